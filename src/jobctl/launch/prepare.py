"""All that a submission consists of, worked out without writing anything. `plan` shows it; `submit` sends it."""

import dataclasses
import os
import pkgutil
import sys
from pathlib import Path

import jinja2

from jobctl.checks import allowance
from jobctl.checks.inspection import Inspection
from jobctl.checks.model import Known
from jobctl.checks.once import Once
from jobctl.experiment import dump
from jobctl.experiment.load import Loaded
from jobctl.jobspec import scripts, site
from jobctl.jobspec.build import Surroundings, build
from jobctl.jobspec.resources import Room
from jobctl.launch import code, data, parents, pins, runtime
from jobctl.launch.archives import Archive
from jobctl.launch.readers import ANYONE, Readers
from jobctl.lean import dataclass
from jobctl.runs import files, homes, in_place
from jobctl.runs.files import Json
from jobctl.runs.spec import DataFile, JobSpec, Shape


@dataclass(frozen=True)
class Prepared:
    loaded: Loaded
    home: Path
    spec: JobSpec
    experiment: Json  # as it is stored
    train_script: str
    eval_script: str | None
    snapshot: code.Snapshot
    archives: list[Archive]
    inspection: Inspection
    estimate: Json | None
    once: Once

    @property
    def notes(self) -> list[str]:
        return self.loaded.findings.notes


def prepare(
    loaded: Loaded,
    *,
    check: bool,
    room: Room | None = None,
    mode: str | None = None,
    force: bool = False,
    once: Once | None = None,
    inherited: Known | None = None,
    home: Path | None = None,
    snapshot: code.Snapshot | None = None,
    workdir: str | None = None,
    model_folder: Path | None = None,
    merged_step: int | None = None,
    commits: dict[str, str] | None = None,
) -> Prepared:
    """The runs of a group share `once`. Those from `home` on are for a run that is resumed, which keeps its own."""
    findings, profile, is_new, once = loaded.findings, loaded.profile, home is None, once or Once()
    home = home or homes.home_for(profile.home)
    readers = once(Readers, home / "snapshots")
    snapshot = snapshot or once(take_code, loaded, home, by=code.inputs_of(loaded))
    own = once(runtime.snapshot)
    pinned = pins.apply(loaded, home) if is_new else []
    inspection = Inspection(loaded, home, once, thoroughly=check, is_new=is_new)
    inspection.hub.whole.update(pin.path for pin in pinned if pin)
    commits = pins.commits(loaded, inspection.hub, once, commits or {})
    if check and is_new and inherited is None:
        named = [loaded.experiment.start_from, loaded.experiment.model.name]
        model_folder = once(parents.model_folder, loaded, home, by=named)
    inspection.of_inputs(snapshot.code, model_folder, inherited, live=snapshot.archive is not None)
    inspection.of_size(in_own_allocation=room is not None)
    copies = [] if findings.problems else data.take(loaded.inputs, readers, once)
    umask = os.umask(0o077)
    os.umask(umask)
    place = (sys.executable, own.name, workdir or os.getcwd(), umask)
    spec = build(loaded, Surroundings(*place, snapshot.code, snapshot.script, room, mode, merged_step))
    spec = pins.offline_if_safe(spec, loaded) if pinned and all(pinned) else spec
    spec = dataclasses.replace(
        spec,
        commits=commits,
        model_files=once(_model_files, loaded, by=loaded.experiment.model),
        data_mode=ANYONE if spec.program else once(data.mode_of, loaded.inputs, readers, by=loaded.inputs.sources()),
    )
    estimate = inspection.of_job(spec)
    allowance.check(findings, spec, estimate if is_new else None, force=force)
    # -I -S: whatever the profile's setup does to Python's variables, the supervisor still starts.
    supervisor = [sys.executable, "-I", "-S", str(home / "snapshots" / own.name), "job"]
    train_script = _script(loaded, spec, spec.train, "training", supervisor, once)
    eval_script = _script(loaded, spec, spec.eval, "evaluation", supervisor, once) if spec.eval else None
    findings.raise_if_any()
    archives = [own, *copies, *filter(None, [snapshot.archive])]
    experiment = dump.stored_experiment(loaded.experiment)
    return Prepared(
        loaded, home, spec, experiment, train_script, eval_script, snapshot, archives, inspection, estimate, once
    )


def take_code(loaded: Loaded, home: Path) -> code.Snapshot:
    scratch = [Path(loaded.profile.scratch)] if loaded.profile.scratch else []
    return code.take(loaded, [*(home / name for name in homes.FOLDERS), *scratch], Readers(home / "snapshots"))


def _model_files(loaded: Loaded) -> list[DataFile]:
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


def _script(loaded: Loaded, spec: JobSpec, shape: Shape, kind: str, supervisor: list[str], once: Once) -> str:
    profile = loaded.profile
    setup = site.setup(profile, shape.gpu_type)
    try:
        template = once(_template, profile.template)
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
