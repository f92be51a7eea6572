"""What has moved on since a run: its packages, jobctl, its model and data on the hub, and its own later launches."""

import inspect
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import jobctl
from jobctl.core.hub import Hub
from jobctl.core.store import files, hub_commits, packages, placeholders, spec
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.reproduce.differences import changes, flat, jobctl_of
from jobctl.login.reproduce.rerun_original import Difference, Draft, Original
from jobctl.login.submit.prepare import PreparedRun

_PATIENCE_S = 60
_FIRST = ("python", "torch", "transformers", "trl", "deepspeed", "accelerate", "peft", "datasets", "tokenizers")
_SHAPE_THE_WEIGHTS = (
    "model.", "data.", "training.", "deepspeed", "accelerate", "trainer.", "rewards", "iterative.", "args", "env.",
    "script", "module", "resources.nodes", "resources.gpus_per_node",
)  # fmt: skip
_TOLD_ELSEWHERE = ("model.", "data.", "start_from", "cluster")


def recorded_commit(original: Original) -> str | None:
    return original.facts.commit_of(hub_commits.of_model(original.spec))


def of(draft: Draft, prepared: PreparedRun) -> Iterator[Difference]:
    original = draft.original
    yield from _history(original)
    yield from _settings(draft, prepared)
    if not (draft.replaces("model.name") or draft.replaces("model.revision")):
        yield from _hub_model(original, prepared.inspection.hub)
    yield from _hub_data(original, prepared)
    then = jobctl_of(original.launch["jobctl_version"], original.spec.runtime)
    if then != (now := jobctl_of(jobctl.__version__, prepared.spec.runtime)):
        yield Difference("jobctl", "jobctl", f"was {then}, is {now}")
    yield from _packages(original, prepared.inspection.python)


def _history(original: Original) -> Iterator[Difference]:
    """A rerun has one set of settings from step 0, where a resumed run may have had several."""
    run, later = original.run, original.launch["experiment"]
    for number in range(original.facts.launch, 1, -1):
        attempt = next((each for each in original.facts.attempts if each.launch == number), None)
        if attempt and not attempt.resumed_from_step:
            return
        earlier = run.read_launch(number - 1)["experiment"]
        changed = [
            f"{each.name} was {_shown(each.a)}"
            for each in changes(flat(earlier), flat(later))
            if each.name.startswith(_SHAPE_THE_WEIGHTS)
        ]
        if spec.read(run, number).code.snapshot != spec.read(run, number - 1).code.snapshot:
            changed.append("the code was older")
        if changed:
            until = f"until step {attempt.resumed_from_step}" if attempt else "before it"
            advice = f"the rerun has the later settings from step 0; --launch {number - 1} repeats the earlier"
            yield Difference("history", f"launch {number}", f"{until}, {', '.join(changed)}; {advice}")
        later = earlier


def _settings(draft: Draft, prepared: PreparedRun) -> Iterator[Difference]:
    """Those that changed without the user's asking."""

    def with_the_profiles(experiment: Json, job: JobSpec) -> Json:
        late = ("\0", "${", draft.original.run.id)  # filled in by the job, or already for the original
        given = {f"env.{name}": text for name, text in job.train.env.items() if not any(each in text for each in late)}
        return given | {"device": job.device} | flat(experiment)

    then = with_the_profiles(draft.original.experiment, draft.original.spec)
    for each in changes(then, with_the_profiles(placeholders.from_stored(prepared.experiment, {}), prepared.spec)):
        is_copy = draft.staging.name in str(each.b)
        if not (draft.replaces(each.name) or each.name.startswith(_TOLD_ELSEWHERE) or is_copy):
            yield Difference("settings", each.name, f"was {_shown(each.a)}, is {_shown(each.b)}")


def _hub_model(original: Original, hub: Hub) -> Iterator[Difference]:
    model = original.spec.model
    tokenizer = hub_commits.of_tokenizer(original.spec)
    if tokenizer.may_move:
        then = original.facts.commit_of(tokenizer)
        if then is None:
            yield Difference("model", tokenizer.name, "its commit on the hub was not recorded; today's is used")
        elif (now := _commit_now(hub, tokenizer.name, "main")) not in (None, then):
            yield _moved("model", tokenizer.name, then, str(now))
    if not model.get("name") or os.path.isabs(name := model["name"]):
        return
    commit = recorded_commit(original)
    if not (commit or model["revision"] or original.spec.start_from):
        yield Difference("model", name, "its commit on the hub was not recorded; today's is used")
    elif commit and (now := _commit_now(hub, name, model["revision"] or "main")) not in (None, commit):
        yield _moved("model", name, commit, str(now))


def _hub_data(original: Original, prepared: PreparedRun) -> Iterator[Difference]:
    used = {(each.name, each.revision) for each in prepared.loaded.inputs.sources()}
    sources = spec.all_sources(original.spec.train_data, original.spec.eval_data)
    for source in {(each.name, each.revision): each for each in sources}.values():
        commit = original.facts.commit_of(hub_commits.of_source(source))
        if commit and (source.name, commit) in used:
            now = prepared.inspection.hub.commit_of(source.name, source.revision, "dataset")
            if now and now != commit:
                yield _moved("data", source.name, commit, now)


def _moved(kind: str, name: str, then: str, now: str) -> Difference:
    return Difference(kind, name, f"has moved from {then[:12]} to {now[:12]}", held=True)


def _commit_now(hub: Hub, name: str, revision: str) -> str | None:
    if commit := hub.commit_of(name, revision):
        return commit
    downloaded = hub.snapshot(name, revision)
    return downloaded.name if downloaded else None


def _packages(original: Original, python: JobPython) -> Iterator[Difference]:
    run, launch = original.run, original.facts.launch
    folders = [run.attempt_dir(each.number) for each in reversed(original.facts.attempts) if each.launch <= launch]
    records = (files.read_mapping(folder / "packages.json") for folder in [*folders, run.launch_dir(launch)])
    then: Json = next(filter(None, records), {})
    try:
        now = _installed(python)
    except Unreadable as reason:
        yield Difference("packages", "packages", f"were not compared: {reason}")
        return
    found = [each for each in changes(then, now) if each.name != "jobctl"]
    for each in sorted(found, key=lambda each: (each.name not in _FIRST, each.a is None, each.name)):
        yield Difference("packages", each.name, f"was {each.a or 'not installed'}, is {each.b or 'not installed'}")


def _installed(python: JobPython) -> Json:
    """By the same function that the job used, in the job's own Python."""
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


def _shown(value: object) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
