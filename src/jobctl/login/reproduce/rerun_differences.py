"""What has moved on since a run: its packages, jobctl, its model and data on the hub, and its own later launches."""

import inspect
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import jobctl
from jobctl.core.hub import Hub
from jobctl.core.locations import is_on_hub
from jobctl.core.store import hub_commits, packages, placeholders, spec
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.report import details
from jobctl.login.report.comparison import flatten
from jobctl.login.reproduce.differences import changes, jobctl_version
from jobctl.login.reproduce.rerun_original import Difference, Draft, Original
from jobctl.login.submit.prepare import PreparedRun

_PATIENCE_S = 60
_LISTED_FIRST = ("python", "torch", "transformers", "trl", "deepspeed", "accelerate", "peft", "datasets", "tokenizers")
_SHAPE_THE_WEIGHTS = (
    "model.", "data.", "training.", "deepspeed", "accelerate", "trainer.", "rewards", "iterative.", "args", "env.",
    "command", "script", "module", "resources.nodes", "resources.gpus_per_node",
)  # fmt: skip
_COMPARED_ELSEWHERE = ("model.", "data.", "start_from", "cluster")
_NO_COMMIT = "its commit on the hub was not recorded; today's is used"


def find(draft: Draft, prepared: PreparedRun) -> Iterator[Difference]:
    original = draft.original
    yield from _history(original)
    yield from _settings(draft, prepared)
    if not (draft.replaces("model.name") or draft.replaces("model.revision")):
        yield from _hub_tokenizer(original, prepared.inspection.hub)
        yield from _hub_model(original, prepared.inspection.hub)
    yield from _hub_data(original, prepared)
    old_version = jobctl_version(original.launch["jobctl_version"], original.spec.runtime)
    new_version = jobctl_version(jobctl.__version__, prepared.spec.runtime)
    if old_version != new_version:
        yield Difference("jobctl", "jobctl", f"was {old_version}, is {new_version}")
    yield from _packages(original, prepared.inspection.python)


def _history(original: Original) -> Iterator[Difference]:
    """The settings that resumes changed on the way. A rerun has one set of them from step 0."""
    run = original.run
    later = original.launch["experiment"]
    for number in range(original.facts.launch, 1, -1):
        first_attempt = next((attempt for attempt in original.facts.attempts if attempt.launch == number), None)
        if first_attempt and not first_attempt.resumed_from_step:  # it began anew, so nothing earlier counts
            return
        earlier = run.read_launch(number - 1)["experiment"]
        changed = [
            f"{change.name} was {_value_text(change.a)}"
            for change in changes(flatten(earlier), flatten(later))
            if change.name.startswith(_SHAPE_THE_WEIGHTS)
        ]
        if spec.read(run, number).code.snapshot != spec.read(run, number - 1).code.snapshot:
            changed.append("the code was older")
        if changed:
            until = "before it"
            if first_attempt:
                until = f"until step {first_attempt.resumed_from_step}"
            advice = f"the rerun has the later settings from step 0; --launch {number - 1} repeats the earlier"
            yield Difference("history", f"launch {number}", f"{until}, {', '.join(changed)}; {advice}")
        later = earlier


def _settings(draft: Draft, prepared: PreparedRun) -> Iterator[Difference]:
    """The settings that changed without the user's asking."""
    original = draft.original
    old = _with_profiles_settings(original.experiment, original.spec, original.run.id)
    new = _with_profiles_settings(placeholders.from_stored(prepared.experiment, {}), prepared.spec, original.run.id)
    for change in changes(old, new):
        is_copy = draft.staging.name in str(change.b)
        if not (draft.replaces(change.name) or change.name.startswith(_COMPARED_ELSEWHERE) or is_copy):
            yield Difference("settings", change.name, f"was {_value_text(change.a)}, is {_value_text(change.b)}")


def _with_profiles_settings(experiment: Json, job: JobSpec, original_id: str) -> Json:
    placeholder_marks = ("\0", "${", original_id)  # filled in by the job, or already for the original
    settings: Json = {}
    for name, value in job.train.env.items():
        if not any(mark in value for mark in placeholder_marks):
            settings[f"env.{name}"] = value
    settings["device"] = job.device
    return settings | flatten(experiment)


def _hub_tokenizer(original: Original, hub: Hub) -> Iterator[Difference]:
    tokenizer = hub_commits.tokenizer_repository(original.spec)
    if not tokenizer.may_move:
        return
    recorded = original.facts.commit_of(tokenizer)
    if recorded is None:
        yield Difference("model", tokenizer.name, _NO_COMMIT)
        return
    today = _todays_commit(hub, tokenizer.name, "main")
    if today and today != recorded:
        yield _moved("model", tokenizer.name, recorded, today)


def _hub_model(original: Original, hub: Hub) -> Iterator[Difference]:
    model = original.spec.model
    name = model.get("name")
    if not (name and is_on_hub(name)):
        return
    recorded = original.model_commit
    if recorded:
        today = _todays_commit(hub, name, model["revision"] or "main")
        if today and today != recorded:
            yield _moved("model", name, recorded, today)
    elif not model["revision"] and not original.spec.start_from:
        yield Difference("model", name, _NO_COMMIT)


def _hub_data(original: Original, prepared: PreparedRun) -> Iterator[Difference]:
    still_used = {(source.name, source.revision) for source in prepared.loaded.inputs.sources()}
    sources = spec.all_sources(original.spec.train_data, original.spec.eval_data)
    distinct = {(source.name, source.revision): source for source in sources}
    for source in distinct.values():
        recorded = original.facts.commit_of(hub_commits.source_repository(source))
        if recorded and (source.name, recorded) in still_used:
            today = prepared.inspection.hub.commit_of(source.name, source.revision, "dataset")
            if today and today != recorded:
                yield _moved("data", source.name, recorded, today)


def _moved(kind: str, name: str, old_commit: str, new_commit: str) -> Difference:
    return Difference(kind, name, f"has moved from {old_commit[:12]} to {new_commit[:12]}", held=True)


def _todays_commit(hub: Hub, name: str, revision: str) -> str | None:
    commit = hub.commit_of(name, revision)
    if commit:
        return commit
    downloaded = hub.snapshot(name, revision)
    if downloaded:
        return downloaded.name
    return None


def _packages(original: Original, python: JobPython) -> Iterator[Difference]:
    recorded = details.recorded_packages(original.run, original.facts.launch, original.attempts)
    try:
        installed = _installed_packages(python)
    except Unreadable as reason:
        yield Difference("packages", "packages", f"were not compared: {reason}")
        return
    changed = [change for change in changes(recorded, installed) if change.name != "jobctl"]
    changed.sort(key=lambda change: (change.name not in _LISTED_FIRST, change.a is None, change.name))
    for change in changed:
        detail = f"was {change.a or 'not installed'}, is {change.b or 'not installed'}"
        yield Difference("packages", change.name, detail)


def _installed_packages(python: JobPython) -> Json:
    """The packages of the job's own Python, by the same function that the job used."""
    argv, env = python.command()
    if argv == [sys.executable]:
        return dict(packages.installed())
    program = f"{inspect.getsource(packages)}\nimport json; print(); print(json.dumps(installed()))"
    try:
        printed = subprocess.check_output(
            [*argv, "-"], input=program.encode(), env=os.environ | env, stderr=subprocess.DEVNULL, timeout=_PATIENCE_S
        )
        return dict(json.loads(printed.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise Unreadable(f"{python.executable} does not run on this machine") from None


def _value_text(value: object) -> str:
    if value is None:
        return "unset"
    if isinstance(value, str):
        return value
    return json.dumps(value)
