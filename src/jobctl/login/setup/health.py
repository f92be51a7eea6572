"""What `jobctl doctor` found, each failure with the line of the profile that mends it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, files
from jobctl.core.store.files import Json
from jobctl.login.report import status

_FAST_INTERFACE = re.compile(r"ib|hsn|bond")
_SLOW_GBIT = 20
_SMALL_DISK_GIB = 5
_OTHER_PYTHON = "python: /shared/env/bin/python"
_OTHER_HOME = "home: /shared/you/jobctl"


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None: it was not checked
    detail: str
    remedy: str | None = None


class _Answer(NamedTuple):
    """One rank's result of one probe."""

    node: str
    result: Json


_Judge = Callable[[RunState, _Answer, str], Finding]  # the last argument is the remedy for a failure


def findings_of(run_state: RunState, *, may_submit: bool, may_requeue: bool) -> list[Finding]:
    """The findings of a doctor's run. `may_submit` and `may_requeue` are what the profile says."""
    folder = run_state.facts.run.doctor_dir
    ranks = [files.read_json(folder / name) for name in files.names_in(folder) if name.startswith("rank-")]
    if ranks:
        findings = list(_rank_findings(run_state, ranks))
    else:
        findings = [_why_no_rank_reported(run_state)]
    findings.append(_permission("submit", files.read_json(folder / "submit.json"), "submit_from_job", may_submit))
    findings.append(_permission("requeue", files.read_json(folder / "requeue.json"), "requeue", may_requeue))
    return findings


def _permission(action: str, record: Json | None, profile_key: str, profile_allows: bool) -> Finding:
    """Whether a job may submit or requeue, against what the profile says."""
    if record is None:
        return Finding(action, None, "the job did not get that far")
    if record["refusal"] is None:
        if profile_allows:
            return Finding(action, True, f"a job may {action}")
        return Finding(action, True, f"a job may {action}", f"{profile_key}: true")
    detail = f"a job may not {action}: {record['refusal'].splitlines()[-1]}"
    if profile_allows:
        return Finding(action, False, detail, f"{profile_key}: false")
    return Finding(action, True, detail)


def _why_no_rank_reported(run_state: RunState) -> Finding:
    facts = run_state.facts
    diagnosis = status.diagnosis_of(run_state)
    summary = diagnosis.summary if diagnosis else f"the job is {run_state.training.state}"
    if facts.attempts:
        log = files.read_tail(facts.run.attempt_dir(facts.attempts[-1].number) / attempts.SUPERVISOR_LOG, 4000)
        error = next((line for line in log.decode(errors="replace").splitlines() if "jobctl:" not in line), summary)
        return Finding("python", False, f"{facts.spec.python} does not start: {error}", _OTHER_PYTHON)
    if diagnosis and diagnosis.cause == "config_mismatch":
        return Finding("setup", False, summary, "setup: [lines that succeed on a node]")
    if run_state.training.state != "failed":
        return Finding("job", False, summary)
    detail = f"{summary}; the nodes may not see {facts.run.home}, or the Python that runs jobctl"
    return Finding("folders", False, detail, _OTHER_HOME)


def _rank_findings(run_state: RunState, ranks: list[Json]) -> Iterator[Finding]:
    spec = run_state.facts.spec
    if len(ranks) < spec.train.ranks:
        home = run_state.facts.run.home
        detail = f"only {len(ranks)} of {spec.train.ranks} ranks reported; a node may not see {home}"
        yield Finding("ranks", False, detail, _OTHER_HOME)
    interface = _best_interface(ranks[0].get("folders", {}).get("interfaces", []))
    yield _probe(run_state, ranks, "python", _judge_python, _OTHER_PYTHON)
    yield _probe(run_state, ranks, "folders", _judge_folders, "scratch: /shared/you/jobctl")
    yield _probe(run_state, ranks, "hub", _judge_hub, "offline: true")
    yield _probe(run_state, ranks, "gpus", _judge_gpus, _OTHER_PYTHON)
    yield _probe(run_state, ranks, "all_reduce", _judge_all_reduce, f"interface: {interface}")
    if spec.device != "cpu" and ranks[0].get("gpus", {}).get("names"):
        remedy = "modules: [gcc]  # or what else gives the nodes a C compiler and Python's headers"
        yield _probe(run_state, ranks, "triton", _judge_triton, remedy)


def _best_interface(interfaces: list[str]) -> str:
    fast = [name for name in interfaces if _FAST_INTERFACE.match(name)]
    external = [name for name in interfaces if name != "lo"]
    return [*fast, *external, "ib0"][0]


def _probe(run_state: RunState, ranks: list[Json], name: str, judge: _Judge, remedy: str) -> Finding:
    """The first failure of a probe on any rank, or else the first rank's finding."""
    answers = [_Answer(rank["node"], rank.get(name) or {"error": "it hung or died"}) for rank in ranks]
    for node, result in answers:
        if "error" not in result:
            continue
        if result.get("lacks_torch"):
            return Finding(name, None, "it needs torch")
        return Finding(name, False, f"on {node}: {result['error']}", remedy)
    findings = [judge(run_state, answer, remedy) for answer in answers]
    return next((finding for finding in findings if finding.ok is False), findings[0])


def _judge_python(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    node, result = answer
    if result["missing"]:
        return Finding(
            "python", False, f"{result['executable']} on {node} lacks {', '.join(result['missing'])}", remedy
        )
    return Finding("python", True, f"Python {result['python']} with torch {result['torch']}")


def _judge_folders(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    if not answer.result["is_shared"]:
        detail = f"{run_state.facts.run.storage.parent} on {answer.node} is another folder than here"
        return Finding("folders", False, detail, remedy)
    free_gib = answer.result["local_free_gib"]
    detail = f"shared and writable; {free_gib:,.0f} GiB free on the node for caches"
    if free_gib < _SMALL_DISK_GIB:
        return Finding("folders", True, detail, "local_dir: /a/larger/disk")
    return Finding("folders", True, detail)


def _judge_hub(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    if not answer.result["asked"]:
        return Finding("hub", None, "jobs run offline; use `jobctl prefetch`")
    return Finding("hub", True, f"{answer.result['endpoint']} answers")


def _judge_gpus(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    spec = run_state.facts.spec
    if spec.device == "cpu" or not spec.train.gpus:
        return Finding("gpus", None, "the profile trains on CPUs")
    if not answer.result["names"]:
        detail = f"torch sees no GPU on {answer.node}: it is a CPU build, or newer than the driver"
        return Finding("gpus", False, detail, f"{remedy}  # or, to train on CPUs, device: cpu")
    return Finding("gpus", True, f"{answer.result['names'][0]}, {answer.result['memory_gib']:.0f} GiB")


def _judge_triton(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    if not answer.result["compiled"]:
        return Finding("triton", None, "it is not installed, so TRL's loss does without")
    return Finding("triton", True, "the kernel of TRL's loss compiles")


def _judge_all_reduce(run_state: RunState, answer: _Answer, remedy: str) -> Finding:
    result = answer.result
    if result["ranks"] == 1:
        return Finding("all_reduce", None, "there is only one rank")
    detail = f"{result['gbit']:.3g} Gbit/s among {result['ranks']} ranks, through {result['backend']}"
    measures_network = result["backend"] == "nccl" and run_state.facts.spec.train.nodes > 1
    if not measures_network:
        return Finding("all_reduce", True, detail)
    if result["gbit"] < _SLOW_GBIT:
        return Finding("all_reduce", False, detail, remedy)
    return Finding("all_reduce", True, detail, f"network_gbit: {result['gbit']:.0f}")
