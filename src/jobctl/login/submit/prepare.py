"""All that a submission consists of, worked out without writing anything. `plan` shows it; `submit` sends it.

Each step returns a new value: the experiment → with its inputs pinned → completed → JobSpec → batch scripts.
"""

import os
import pkgutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from jobctl.core.backends import clusters
from jobctl.core.store import homes, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec, Shape
from jobctl.login.checks import allowance
from jobctl.login.checks.inspection import Inspection
from jobctl.login.checks.model import KnownModel
from jobctl.login.config import dump
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.estimate import inference
from jobctl.login.estimate.run import Estimate
from jobctl.login.jobspec import preparation, programs, scripts, site
from jobctl.login.jobspec.build import PinnedInputs, Surroundings, build
from jobctl.login.jobspec.complete import completed
from jobctl.login.jobspec.resources import HeldResources
from jobctl.login.snapshot import code, data
from jobctl.login.snapshot.archives import Archive
from jobctl.login.snapshot.readers import ANYONE, current_umask
from jobctl.login.submit import node_share, pins
from jobctl.login.submit.shared import SharedWork


@dataclass(frozen=True)
class PreparedRun:
    loaded: LoadedExperiment  # pinned and completed
    home: Path
    spec: JobSpec
    experiment: Json  # as it is stored
    train_script: str
    eval_script: str | None
    snapshot: code.Snapshot
    archives: list[Archive]
    inspection: Inspection
    estimate: Estimate | None
    shared: SharedWork
    prepare_script: str | None = None

    @property
    def notes(self) -> list[str]:
        return self.loaded.findings.notes

    @property
    def program_words(self) -> list[str]:
        """The final command line of the user's own program, with each placeholder by its name."""
        if self.spec.program is None:
            return []
        words: list[str] = placeholders.from_stored(placeholders.to_stored(programs.command_line(self.spec)), {})
        return words

    def with_spec(self, **changes: Any) -> "PreparedRun":
        return replace(self, spec=replace(self.spec, **changes))


class Earlier(NamedTuple):
    """What a launch keeps from an earlier one, which it resumes or repeats. None is taken as it is now."""

    home: Path | None = None  # of a run that exists already
    snapshot: code.Snapshot | None = None
    workdir: str | None = None
    commits: dict[str, str] | None = None
    model_folder: Path | None = None  # a checkpoint, for the checks to read in place of model.name
    merged_step: int | None = None  # of a launch that only merges its adapter


_NOTHING_EARLIER = Earlier()


def prepare(
    loaded: LoadedExperiment,
    *,
    check: bool,
    held: HeldResources | None = None,
    mode: str | None = None,
    force: bool = False,
    shared: SharedWork | None = None,
    inherited: KnownModel | None = None,
    earlier: Earlier = _NOTHING_EARLIER,
) -> PreparedRun:
    """The runs of a group have one `shared`. `inherited` is the model that an earlier stage will leave."""
    is_new = earlier.home is None
    shared = shared or SharedWork()
    home = earlier.home or homes.home_for(loaded.profile.home)
    snapshot = earlier.snapshot or shared.code_of(loaded, home)

    prefetched = pins.prefetched_for(loaded, home) if is_new else {}
    loaded = pins.as_prefetched(loaded, prefetched)
    inspection = Inspection(loaded, home, shared.checks, thoroughly=check, is_new=is_new)
    inspection.hub.whole.update(pin.path for pin in prefetched.values() if pin)
    commits = pins.commits(loaded, inspection.hub, earlier.commits or {})

    model_folder = earlier.model_folder
    if check and is_new and inherited is None:
        model_folder = shared.parent_folder(loaded, home)
    inspection.check_inputs(snapshot.code, model_folder, inherited, live=snapshot.archive is not None)

    readers = shared.readers(home / "snapshots")
    archives = [shared.runtime]
    if not loaded.findings.problems:
        config = inspection.model_config
        loaded = inference.with_enough_gpus(loaded, config, inspection.tracer, in_own_allocation=held is not None)
        inputs, data_copies = shared.data_copies.take(loaded.inputs, readers)
        loaded = replace(loaded, inputs=inputs)
        archives += data_copies
    if snapshot.archive:
        archives.append(snapshot.archive)
    data_mode = ANYONE if loaded.is_script else data.mode_of(loaded.inputs, readers)
    are_prefetched = bool(prefetched) and all(prefetched.values())
    pinned = PinnedInputs(snapshot.code, snapshot.script, commits, pins.model_files(loaded), data_mode, are_prefetched)

    loaded = completed(loaded, held)
    spec = build(loaded, _surroundings(loaded, shared, earlier, held, mode), pinned)
    with clusters.on(spec.cluster):
        spec = node_share.fitted(spec, loaded, inspection.cluster)
        spec = preparation.added(spec, loaded, _counted_tokens(inspection), is_new=is_new)
        estimate = inspection.check_job(loaded, spec, live=snapshot.archive is not None)
    allowance.check(loaded.findings, spec, estimate if is_new else None, force=force)

    train_script = _batch_script(loaded, spec, spec.train, "training", home)
    eval_script = _batch_script(loaded, spec, spec.eval, "evaluation", home) if spec.eval else None
    prepare_script = _batch_script(loaded, spec, spec.prepare, "data", home) if spec.prepare else None
    loaded.findings.raise_if_any()
    experiment = dump.stored_experiment(loaded.experiment)
    prepared = PreparedRun(
        loaded, home, spec, experiment, train_script, eval_script, snapshot, archives, inspection, estimate, shared
    )
    return replace(prepared, prepare_script=prepare_script)


def _counted_tokens(inspection: Inspection) -> float | None:
    """Of all the training data. None where the checks have not seen how much there is."""
    tokens = inspection.preview.tokens
    if tokens is None or tokens.rows is None:
        return None
    return tokens.rows * tokens.mean


def _surroundings(
    loaded: LoadedExperiment, shared: SharedWork, earlier: Earlier, held: HeldResources | None, mode: str | None
) -> Surroundings:
    needs_default = held or (loaded.backend.uses_slurm and not site.cluster_named(loaded.profile))
    return Surroundings(
        python=sys.executable,
        runtime=shared.runtime.name,
        workdir=earlier.workdir or os.getcwd(),
        umask=current_umask(),
        default_cluster=clusters.default() if needs_default else None,
        held=held,
        mode=mode,
        merged_step=earlier.merged_step,
    )


def _batch_script(loaded: LoadedExperiment, spec: JobSpec, shape: Shape, kind: str, home: Path) -> str:
    profile = loaded.profile
    findings = loaded.profile_findings
    setup = site.setup(profile, shape.gpu_type)
    template = profile.template
    is_users_own = spec.batch is not None and shape is spec.train
    if is_users_own:  # which has its own lines for both
        setup = []
        template = None
    # -I -S: whatever the profile's setup does to Python's variables, the supervisor still starts.
    supervisor = [
        profile.supervisor_python or sys.executable,
        "-I",
        "-S",
        str(home / "snapshots" / spec.runtime),
        "job",
    ]
    try:
        script = scripts.render(_template(template), spec, shape, kind=kind, setup=setup, supervisor=supervisor)
    except (OSError, UnicodeDecodeError, jinja2.TemplateError) as error:
        cause = f"the template fails: {error}"
        if isinstance(error, jinja2.TemplateSyntaxError):
            cause = f"the template fails on line {error.lineno}: {error}"
        findings.add(("template",), cause, "start from slurm_templates/job.sbatch.j2")
        return ""
    if spec.runtime not in script:
        findings.add(("template",), "the template never starts the supervisor", "end it with: exec {{ supervisor }}")
    return script


def _template(path: str | None) -> str:
    if path:
        return Path(path).read_text(encoding="utf-8-sig")
    return (pkgutil.get_data("jobctl", "slurm_templates/job.sbatch.j2") or b"").decode()
