"""Writing a run and its launches."""

import json
import os
import re
import shlex
import time
from collections.abc import Sequence

import jobctl
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import refuse
from jobctl.core.store import attempts, checkpoints, files, homes, placeholders, spec, unsettled
from jobctl.core.store.files import Json
from jobctl.core.store.run import FORMAT_VERSION, Identity, Run, current_user, new_id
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
    files.write_json(run.dir / "run.json", run.identity)
    unsettled.mark(run)
    repeats.remember(run, prepared)


def remove(run: Run) -> None:
    for folder in {run.storage, run.dir}:
        if folder.is_dir():
            checkpoints.discard(folder)


def write_launch(run: Run, number: int, prepared: PreparedRun, argv: Sequence[str], amendment: int = 0) -> None:
    target = run.spec_dir(number, amendment)
    loaded, job, shared = prepared.loaded, prepared.spec, prepared.shared
    for archive in prepared.archives:
        archive.store(prepared.home)
    record = {
        "command": _command(loaded, argv),
        "cwd": os.getcwd(),
        "host": os.uname().nodename,
        "user": current_user(),
        "at": time.time(),
        "jobctl_version": jobctl.__version__,
        "file": str(loaded.file),
        "git": prepared.snapshot.git,
        "experiment": prepared.experiment,
        "references": _references(loaded),
    }
    deepspeed = job.deepspeed and placeholders.from_stored(
        placeholders.to_stored(job.deepspeed), placeholders.run_values(run)
    )
    texts = {
        "launch.json": json.dumps(record),
        "packages.json": shared.packages_json,
        "spec.json": spec.as_text(job),
        "experiment.yaml": dump.to_yaml(prepared.experiment),
        "profile.yaml": _profile(loaded),
        "train.sbatch": prepared.train_script,
        "eval.sbatch": prepared.eval_script,
        "git.diff": os.fsdecode(prepared.snapshot.diff),
        "deepspeed.json": json.dumps(deepspeed, indent=1) if deepspeed else None,
        "accelerate.json": json.dumps(job.accelerate, indent=1) if job.accelerate else None,
        "estimate.json": json.dumps(prepared.estimate) if prepared.estimate else None,
    }
    draft = files.aside(target)
    readers = shared.readers(prepared.home / "runs")
    modes = dict.fromkeys(texts, readers.by_own_mode(loaded.files))
    modes |= {"git.diff": archives.mode_of(job.code.snapshot or ""), "packages.json": ANYONE, "estimate.json": ANYONE}
    os.makedirs(draft)
    for name, text in texts.items():
        if text:
            _write(f"{draft}/{name}", text, modes[name], shared.first_copies.get((name, text)))
    if not amendment:
        attempts.set_room_aside(draft)
    draft.rename(target)
    for name in _OFTEN_THE_SAME:
        shared.first_copies.setdefault((name, texts[name]), f"{target}/{name}")


def _write(path: str, text: str, mode: int, twin: str | None) -> None:
    """The runs of a sweep share the files that are the same, since a quota counts each."""
    if twin:
        with passing_over(OSError):  # not every file system has links
            os.link(twin, path)
            return
    with open(path, "wb", opener=files.with_mode(mode)) as file:
        file.write(text.encode(errors="surrogateescape"))


def _references(loaded: LoadedExperiment) -> list[Json]:
    """Less the variables whose values have turned out to be in a secret, as after a flag such as --api-key."""
    secrets = loaded.secrets.needed.values()
    references = [*loaded.findings.references, *loaded.profile_findings.references]
    return [each._asdict() for each in references if not any(_overlap(each.value, secret) for secret in secrets)]


def _overlap(value: str, secret: str) -> bool:
    return value == secret or (credentials.is_worth_searching_for(value) and value in secret)


def _command(loaded: LoadedExperiment, argv: Sequence[str]) -> str:
    return shell_line([loaded.secrets.redact_argument(argument) for argument in argv])


def _profile(loaded: LoadedExperiment) -> str:
    return dump.to_yaml(dump.stored_profile(loaded.profile))


def shell_line(argv: Sequence[str]) -> str:
    """One line, even if an argument holds a line break."""

    def quote(word: str) -> str:
        if not re.search(r"[\x00-\x1f]", word):
            return shlex.quote(word)
        escaped = re.sub(r"([\\'])", r"\\\1", word).replace("\n", "\\n")
        return "$'" + re.sub(r"[\x00-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", escaped) + "'"

    return " ".join(map(quote, argv))
