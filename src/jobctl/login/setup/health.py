"""What `jobctl doctor` found, each failure with the line of the profile that mends it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, files
from jobctl.core.store.files import Json
from jobctl.login.report import status

_FAST = re.compile(r"ib|hsn|bond")
_SLOW_GBIT = 20
_SMALL_DISK_GIB = 5


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None: it was not checked
    detail: str
    remedy: str | None = None


def of(run_state: RunState, *, may_submit: bool, may_requeue: bool) -> list[Finding]:
    """The last two are what the profile says."""
    folder = run_state.facts.run.dir / "doctor"
    ranks = [files.read_json(folder / name) for name in files.names_in(folder) if name.startswith("rank-")]
    found = list(_of_ranks(run_state, ranks)) if ranks else [_of_silence(run_state)]
    for name, key, claimed in (("submit", "submit_from_job", may_submit), ("requeue", "requeue", may_requeue)):
        record = files.read_json(folder / f"{name}.json")
        if record is None:
            found.append(Finding(name, None, "the job did not get that far"))
        elif record["refusal"] is None:
            found.append(Finding(name, True, f"a job may {name}", None if claimed else f"{key}: true"))
        else:
            detail = f"a job may not {name}: {record['refusal'].splitlines()[-1]}"
            found.append(Finding(name, not claimed, detail, f"{key}: false" if claimed else None))
    return found


def _of_silence(run_state: RunState) -> Finding:
    """No rank has reported."""
    facts, diagnosis = run_state.facts, status.diagnosis_of(run_state)
    words = diagnosis.summary if diagnosis else f"the job is {run_state.training.state}"
    if facts.attempts:
        log = files.read_tail(facts.run.attempt_dir(facts.attempts[-1].number) / attempts.SUPERVISOR_LOG, 4000)
        said = next((line for line in log.decode(errors="replace").splitlines() if "jobctl:" not in line), words)
        return Finding("python", False, f"{facts.spec.python} does not start: {said}", "python: /shared/env/bin/python")
    if diagnosis and diagnosis.cause == "config_mismatch":
        return Finding("setup", False, words, "setup: [lines that succeed on a node]")
    if run_state.training.state != "failed":
        return Finding("job", False, words)
    detail = f"{words}; the nodes may not see {facts.run.home}, or the Python that runs jobctl"
    return Finding("folders", False, detail, "home: /shared/you/jobctl")


def _of_ranks(run_state: RunState, ranks: list[Json]) -> Iterator[Finding]:
    spec = run_state.facts.spec
    if len(ranks) < spec.train.ranks:
        detail = (
            f"only {len(ranks)} of {spec.train.ranks} ranks reported; a node may not see {run_state.facts.run.home}"
        )
        yield Finding("ranks", False, detail, "home: /shared/you/jobctl")
    interfaces = ranks[0].get("folders", {}).get("interfaces", [])
    fast = next(filter(_FAST.match, interfaces), None) or next((name for name in interfaces if name != "lo"), "ib0")
    remedies = {
        "python": "python: /shared/env/bin/python",
        "folders": "scratch: /shared/you/jobctl",
        "hub": "offline: true",
        "gpus": "python: /shared/env/bin/python",
        "all_reduce": f"interface: {fast}",
    }
    if spec.device != "cpu" and ranks[0].get("gpus", {}).get("names"):
        remedies["triton"] = "modules: [gcc]  # or what else gives the nodes a C compiler and Python's headers"
    for name, remedy in remedies.items():
        answers = [(rank["node"], rank.get(name) or {"error": "it hung or died"}) for rank in ranks]
        failed = next(((node, each["error"]) for node, each in answers if "error" in each), None)
        if failed and "No module named 'torch'" in failed[1]:
            yield Finding(name, None, "it needs torch")
        elif failed:
            yield Finding(name, False, f"on {failed[0]}: {failed[1]}", remedy)
        else:
            judged = [_judge(run_state, name, node, each, remedy) for node, each in answers]
            yield next((each for each in judged if each.ok is False), judged[0])


def _judge(run_state: RunState, name: str, node: str, answer: Json, remedy: str) -> Finding:
    spec = run_state.facts.spec
    if name == "python":
        if answer["missing"]:
            return Finding(
                name, False, f"{answer['executable']} on {node} lacks {', '.join(answer['missing'])}", remedy
            )
        return Finding(name, True, f"Python {answer['python']} with torch {answer['torch']}")
    if name == "folders":
        if not answer["is_shared"]:
            return Finding(
                name, False, f"{run_state.facts.run.storage.parent} on {node} is another folder than here", remedy
            )
        free_gib = answer["local_free_gib"]
        detail = f"shared and writable; {free_gib:,.0f} GiB free on the node for caches"
        return Finding(name, True, detail, "local_dir: /a/larger/disk" if free_gib < _SMALL_DISK_GIB else None)
    if name == "hub":
        if not answer["asked"]:
            return Finding(name, None, "jobs run offline; use `jobctl prefetch`")
        return Finding(name, True, f"{answer['endpoint']} answers")
    if name == "gpus":
        if spec.device == "cpu" or not spec.train.gpus:
            return Finding(name, None, "the profile trains on CPUs")
        if not answer["names"]:
            detail = f"torch sees no GPU on {node}: it is a CPU build, or newer than the driver"
            return Finding(name, False, detail, f"{remedy}  # or, to train on CPUs, device: cpu")
        return Finding(name, True, f"{answer['names'][0]}, {answer['memory_gib']:.0f} GiB")
    if name == "triton":
        if not answer["compiled"]:
            return Finding(name, None, "it is not installed, so TRL's loss does without")
        return Finding(name, True, "the kernel of TRL's loss compiles")
    if answer["ranks"] == 1:
        return Finding(name, None, "there is only one rank")
    detail = f"{answer['gbit']:.3g} Gbit/s among {answer['ranks']} ranks, through {answer['backend']}"
    if answer["backend"] == "nccl" and spec.train.nodes > 1:
        slow = answer["gbit"] < _SLOW_GBIT
        return Finding(name, not slow, detail, remedy if slow else f"network_gbit: {answer['gbit']:.0f}")
    return Finding(name, True, detail)
