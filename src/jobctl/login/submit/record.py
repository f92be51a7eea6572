"""Writing a run and its launches."""

import json
import os
import re
import shlex
import time
from collections.abc import Iterable, Sequence

import jobctl
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import refuse
from jobctl.core.store import attempts, checkpoints, files, homes, placeholders, spec, unsettled
from jobctl.core.store.files import Json
from jobctl.core.store.run import FORMAT_VERSION, IDENTITY_FILE, Identity, Run, current_user, new_id
from jobctl.login.config import credentials, dump
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.readers import ANYONE
from jobctl.login.submit import repeats
from jobctl.login.submit.prepare import PreparedRun

_OFTEN_THE_SAME = ("packages.json", "profile.yaml", "git.diff", "deepspeed.json", "estimate.json")


def place_of(prepared: PreparedRun, run_id: str, origin: Json) -> Run:
    """Nothing is written."""
    scratch = prepared.loaded.profile.scratch
    storage = os.path.join(scratch, run_id) if scratch else None
    identity = Identity(FORMAT_VERSION, run_id, prepared.spec.name, current_user(), time.time(), storage, origin)
    return Run(prepared.home / "runs" / run_id, identity)


def new_run(prepared: PreparedRun, origin: Json, run_id: str | None = None) -> Run:
    """Not yet visible: it has no run.json until `publish`."""
    run = place_of(prepared, run_id or new_id(), origin)
    try:
        homes.make(prepared.home)
        run.dir.mkdir(parents=True)
        if run.identity.scratch:
            run.storage.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remove(run)
        remedy = "set JOBCTL_HOME, or home and scratch in the profile, to a folder that you and the nodes can write"
        raise refuse(f"cannot create {error.filename}: {error.strerror}", remedy) from None
    return run


def publish(run: Run, prepared: PreparedRun) -> None:
    files.write_json(run.dir / IDENTITY_FILE, run.identity)
    unsettled.mark(run)
    repeats.remember(run, prepared)


def remove(run: Run) -> None:
    for folder in {run.storage, run.dir}:
        if folder.is_dir():
            checkpoints.discard(folder)


def write_launch(run: Run, number: int, prepared: PreparedRun, argv: Sequence[str], amendment: int = 0) -> None:
    for archive in prepared.archives:
        archive.store(prepared.home)
    texts = _launch_files(run, number, prepared, argv)
    modes = _modes_of(texts, prepared)
    first_copies = prepared.shared.first_copies
    target = run.spec_dir(number, amendment)
    draft = files.aside(target)
    os.makedirs(draft)
    for name, text in texts.items():
        _write(f"{draft}/{name}", text, modes[name], first_copies.get((name, text)))
    if not amendment:
        attempts.set_room_aside(draft)
    draft.rename(target)
    for name in texts.keys() & _OFTEN_THE_SAME:
        first_copies.setdefault((name, texts[name]), f"{target}/{name}")


def _launch_files(run: Run, launch: int, prepared: PreparedRun, argv: Sequence[str]) -> dict[str, str]:
    """The text of each, by its name."""
    job = prepared.spec
    texts = {
        "launch.json": json.dumps(_launch_record(prepared, argv)),
        "packages.json": prepared.shared.packages_json,
        "spec.json": spec.as_text(job),
        "experiment.yaml": dump.to_yaml(prepared.experiment),
        "profile.yaml": dump.to_yaml(dump.stored_profile(prepared.loaded.profile)),
        "train.sbatch": prepared.train_script,
    }
    if prepared.eval_script:
        texts["eval.sbatch"] = prepared.eval_script
    if prepared.prepare_script:
        texts["prepare.sbatch"] = prepared.prepare_script
    if prepared.snapshot.diff:
        texts["git.diff"] = os.fsdecode(prepared.snapshot.diff)
    if job.deepspeed:
        values = placeholders.run_values(run, launch)
        filled_in = placeholders.from_stored(placeholders.to_stored(job.deepspeed), values)
        texts["deepspeed.json"] = json.dumps(filled_in, indent=1)
    if job.accelerate:
        texts["accelerate.json"] = json.dumps(job.accelerate, indent=1)
    if prepared.estimate:
        texts["estimate.json"] = json.dumps(prepared.estimate.to_json())
    return texts


def _launch_record(prepared: PreparedRun, argv: Sequence[str]) -> Json:
    loaded = prepared.loaded
    return {
        "command": shell_line([loaded.secrets.redact_argument(argument) for argument in argv]),
        "program": prepared.program_words,
        "cwd": os.getcwd(),
        "host": os.uname().nodename,
        "user": current_user(),
        "at": time.time(),
        "jobctl_version": jobctl.__version__,
        "file": str(loaded.file),
        "git": prepared.snapshot.git,
        "experiment": prepared.experiment,
        "references": _variable_uses(loaded),
    }


def _modes_of(names: Iterable[str], prepared: PreparedRun) -> dict[str, int]:
    """None of the files is more readable than what it quotes."""
    of_settings = prepared.shared.readers(prepared.home / "runs").by_own_mode(prepared.loaded.files)
    of_code = archives.mode_of(prepared.spec.code.snapshot or "")
    return dict.fromkeys(names, of_settings) | {"git.diff": of_code, "packages.json": ANYONE, "estimate.json": ANYONE}


def _write(path: str, text: str, mode: int, twin: str | None) -> None:
    """The runs of a sweep share the files that are the same, since a quota counts each."""
    if twin:
        with passing_over(OSError):  # not every file system has links
            os.link(twin, path)
            return
    with open(path, "wb", opener=files.with_mode(mode)) as file:
        file.write(text.encode(errors="surrogateescape"))


def _variable_uses(loaded: LoadedExperiment) -> list[Json]:
    """Less the variables whose values have turned out to be in a secret, as after a flag such as --api-key."""
    secrets = loaded.secrets.needed.values()
    uses = [*loaded.findings.variable_uses, *loaded.profile_findings.variable_uses]
    return [use._asdict() for use in uses if not any(_overlap(use.value, secret) for secret in secrets)]


def _overlap(value: str, secret: str) -> bool:
    return value == secret or (credentials.is_worth_searching_for(value) and value in secret)


def shell_line(argv: Sequence[str]) -> str:
    """One line, even if an argument holds a line break."""

    def quote(word: str) -> str:
        if not re.search(r"[\x00-\x1f]", word):
            return shlex.quote(word)
        escaped = re.sub(r"([\\'])", r"\\\1", word).replace("\n", "\\n")
        return "$'" + re.sub(r"[\x00-\x1f]", lambda control: f"\\x{ord(control[0]):02x}", escaped) + "'"

    return " ".join(map(quote, argv))
