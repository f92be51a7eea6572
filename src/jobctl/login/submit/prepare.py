"""All that a submission consists of, worked out without writing anything. `plan` shows it; `submit` sends it."""

import dataclasses
import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path

import jinja2

from jobctl.core.backends import clusters
from jobctl.core.store import files, homes, in_place
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, JobSpec, Shape
from jobctl.login.checks import allowance
from jobctl.login.checks.inspection import Inspection
from jobctl.login.checks.model import Known
from jobctl.login.config import dump
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import scripts, services, site
from jobctl.login.jobspec.build import Surroundings, build
from jobctl.login.jobspec.resources import Room
from jobctl.login.snapshot import code, data
from jobctl.login.snapshot.archives import Archive
from jobctl.login.snapshot.readers import ANYONE
from jobctl.login.submit import node_share, pins
from jobctl.login.submit.shared import Shared


@dataclass(frozen=True)
class PreparedRun:
    loaded: LoadedExperiment
    home: Path
    spec: JobSpec
    experiment: Json  # as it is stored
    train_script: str
    eval_script: str | None
    snapshot: code.Snapshot
    archives: list[Archive]
    inspection: Inspection
    estimate: Json | None
    shared: Shared

    @property
    def notes(self) -> list[str]:
        return self.loaded.findings.notes


def prepare(
    loaded: LoadedExperiment,
    *,
    check: bool,
    room: Room | None = None,
    mode: str | None = None,
    force: bool = False,
    shared: Shared | None = None,
    inherited: Known | None = None,
    home: Path | None = None,
    snapshot: code.Snapshot | None = None,
    workdir: str | None = None,
    model_folder: Path | None = None,
    merged_step: int | None = None,
    commits: dict[str, str] | None = None,
) -> PreparedRun:
    """A group has one `shared`. The arguments from `home` on are for a resumed run, which keeps its own."""
    findings, profile = loaded.findings, loaded.profile
    is_new = home is None
    shared = shared or Shared()
    home = home or homes.home_for(profile.home)
    readers = shared.readers(home / "snapshots")
    snapshot = snapshot or shared.code_of(loaded, home)
    own = shared.runtime
    pinned = pins.apply(loaded, home) if is_new else []
    inspection = Inspection(loaded, home, shared.inspector, thoroughly=check, is_new=is_new)
    inspection.hub.whole.update(pin.path for pin in pinned if pin)
    commits = pins.commits(loaded, inspection.hub, commits or {})
    if check and is_new and inherited is None:
        model_folder = shared.parent_folder(loaded, home)
    inspection.of_inputs(snapshot.code, model_folder, inherited, live=snapshot.archive is not None)
    inspection.of_size(in_own_allocation=room is not None)
    copies = [] if findings.problems else shared.data_copies.take(loaded.inputs, readers)
    umask = os.umask(0o077)
    os.umask(umask)
    place = (sys.executable, own.name, workdir or os.getcwd(), umask)
    spec = build(loaded, Surroundings(*place, snapshot.code, snapshot.script, room, mode, merged_step))
    spec = pins.offline_if_safe(spec, loaded) if pinned and all(pinned) else spec
    spec = dataclasses.replace(
        spec,
        commits=commits,
        model_files=_model_files(loaded),
        data_mode=ANYONE if spec.program else data.mode_of(loaded.inputs, readers),
    )
    spec = _on_its_cluster(services.with_shared_node(spec, loaded), loaded)
    with clusters.on(spec.cluster):
        spec = node_share.fitted(spec, loaded, inspection.cluster)
        estimate = inspection.of_job(spec)
    allowance.check(findings, spec, estimate if is_new else None, force=force)
    # -I -S: whatever the profile's setup does to Python's variables, the supervisor still starts.
    supervisor = [profile.supervisor_python or sys.executable, "-I", "-S", str(home / "snapshots" / own.name), "job"]
    train_script = _script(loaded, spec, spec.train, "training", supervisor)
    eval_script = _script(loaded, spec, spec.eval, "evaluation", supervisor) if spec.eval else None
    findings.raise_if_any()
    archives = [own, *copies, *filter(None, [snapshot.archive])]
    experiment = dump.stored_experiment(loaded.experiment)
    return PreparedRun(
        loaded, home, spec, experiment, train_script, eval_script, snapshot, archives, inspection, estimate, shared
    )


def _on_its_cluster(spec: JobSpec, loaded: LoadedExperiment) -> JobSpec:
    if spec.backend == "local":
        return spec
    named = None if spec.backend == "allocation" else site.cluster_named(loaded.profile)
    if named and ("," in named or named == "all"):
        loaded.profile_findings.add(
            ("clusters",),
            f"a run stays on one cluster, and {named} are several",
            "name one, as clusters in the profile",
        )
    return dataclasses.replace(spec, cluster=named or clusters.default(), is_sent_to_cluster=bool(named))


def _model_files(loaded: LoadedExperiment) -> list[DataFile]:
    """Those of a local model, its tokenizer, and the base model of a local adapter."""
    model = loaded.experiment.model
    if loaded.is_script:
        return []
    folders = [name for name in (model.name, model.tokenizer_path) if name and os.path.isabs(name)]
    adapters = filter(None, (files.read_json(Path(folder, "adapter_config.json")) for folder in folders[:1]))
    folders += [base for each in adapters if os.path.isabs(base := str(each.get("base_model_name_or_path")))]
    made_later = tuple(filter(lambda start: start != "/", loaded.inputs.made_later))
    return [
        file
        for folder in dict.fromkeys(folders)
        if not folder.startswith(made_later)
        for file in in_place.files_of_model(folder)
    ]


def _template(own: str | None) -> str:
    if own:
        return Path(own).read_text(encoding="utf-8-sig")
    return (pkgutil.get_data("jobctl", "slurm_templates/job.sbatch.j2") or b"").decode()


def _script(loaded: LoadedExperiment, spec: JobSpec, shape: Shape, kind: str, supervisor: list[str]) -> str:
    profile = loaded.profile
    setup = site.setup(profile, shape.gpu_type)
    try:
        template = _template(profile.template)
        script = scripts.render(template, spec, shape, kind=kind, setup=setup, supervisor=supervisor)
    except (OSError, UnicodeDecodeError, jinja2.TemplateError) as error:
        line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        loaded.profile_findings.add(
            ("template",), f"the template fails{line}: {error}", "start from slurm_templates/job.sbatch.j2"
        )
        return ""
    if spec.runtime not in script:
        loaded.profile_findings.add(
            ("template",), "the template never starts the supervisor", "end it with: exec {{ supervisor }}"
        )
    return script
