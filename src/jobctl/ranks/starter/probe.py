"""The checks that `jobctl doctor` runs on every rank. Each finding is written at once, since the next may hang."""

import importlib.util
import math
import os
import shutil
import socket
import sys
import time
from datetime import timedelta
from typing import Any

from jobctl.core.hub import Hub, Unanswered
from jobctl.core.store import files, packages
from jobctl.core.store.rank_variables import RankVariables

_NEEDED = ("torch", "transformers", "trl", "deepspeed", "datasets", "accelerate", "peft")
_MEETING_S = 60
_ROUNDS = 3
_FLOATS = {"cuda": 2**26, "cpu": 2**21}
_WORDS = 16


def main() -> None:
    checks = {
        "python": _python,
        "folders": _folders,
        "hub": _hub,
        "gpus": _gpus,
        "all_reduce": _all_reduce,
        "triton": _triton,
    }
    findings: files.Json = {"node": os.environ.get("SLURMD_NODENAME") or socket.gethostname()}
    record = RankVariables.read().run_dir / "doctor" / f"rank-{os.environ['RANK']}.json"
    for name, check in checks.items():
        print(f"checking {name}")
        try:
            findings[name] = check()
        except Exception as error:
            message = f"{type(error).__name__}: {error}".strip()
            lacks_torch = isinstance(error, ModuleNotFoundError) and error.name == "torch"
            findings[name] = {"error": message.splitlines()[0], "lacks_torch": lacks_torch}
        files.write_json(record, findings)


def _python() -> files.Json:
    versions = packages.installed()
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    return {
        "executable": sys.executable,
        "missing": missing,
        "python": versions.get("python"),
        "torch": versions.get("torch"),
    }


def _folders() -> files.Json:
    variables = RankVariables.read()
    assert variables.checkpoint_dir and variables.node_dir
    storage = variables.checkpoint_dir.parent
    is_shared = (storage / "doctor-was-here").exists()
    files.write_bytes(storage / f"written-by-{os.environ['RANK']}", b"")
    return {
        "is_shared": is_shared,
        "local_free_gib": shutil.disk_usage(variables.node_dir).free / 2**30,
        "interfaces": [name for _, name in socket.if_nameindex()],
    }


def _hub() -> files.Json:
    hub = Hub({name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"})
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0"):
        return {"endpoint": hub.endpoint, "asked": False}
    try:
        hub.greet()
    except Unanswered as reason:
        return {"error": str(reason)}
    return {"endpoint": hub.endpoint, "asked": True}


def _gpus() -> files.Json:
    torch = _torch()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if not gpus:
        return {"names": [], "memory_gib": None}
    return {"names": [gpu.name for gpu in gpus], "memory_gib": gpus[0].total_memory / 2**30}


def _runs_on_gpu() -> bool:
    profiles_device = sys.argv[1]
    return bool(_torch().cuda.is_available()) and profiles_device != "cpu"


def _all_reduce() -> files.Json:
    torch = _torch()
    device = "cpu"
    backend = "gloo"
    if _runs_on_gpu():
        device = "cuda"
        backend = "nccl"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist = torch.distributed
    dist.init_process_group(backend, timeout=timedelta(seconds=_MEETING_S))
    ranks = dist.get_world_size()
    times_s = []
    for _ in range(1 + _ROUNDS):  # the first sets up the connections
        values = torch.ones(_FLOATS[device], device=device)
        began = time.perf_counter()
        dist.all_reduce(values)
        total = values[-1].item()  # which waits for the GPU
        times_s.append(time.perf_counter() - began)
        if total != ranks:
            raise ArithmeticError(f"the sum over {ranks} ranks came out as {total}")
    backend = dist.get_backend()
    dist.destroy_process_group()
    # Bus bandwidth, as nccl-tests has it: what one link carries, whatever the number of ranks.
    bits_on_a_link = 32 * _FLOATS[device] * 2 * (ranks - 1) / ranks
    gbit = bits_on_a_link / min(times_s[1:]) / 1e9
    return {"backend": backend, "ranks": ranks, "gbit": gbit}


def _triton() -> files.Json:
    """Triton builds each kernel as it is first called, and needs a C compiler and Python's headers for that."""
    if not _runs_on_gpu() or importlib.util.find_spec("triton") is None:
        return {"compiled": False}
    run_loss_kernel("cuda")
    return {"compiled": True}


def run_loss_kernel(device: str) -> None:
    """Computes one log-probability through TRL, which takes its Triton kernel on a GPU."""
    torch = _torch()
    log_probs_of = importlib.import_module("trl.trainer.utils").selective_log_softmax
    logits = torch.zeros(1, 2, _WORDS, device=device)
    chosen = torch.zeros(1, 2, dtype=torch.long, device=device)
    probability = log_probs_of(logits, chosen).exp().mean().item()
    if not math.isclose(probability, 1 / _WORDS, rel_tol=1e-3):
        raise ArithmeticError(f"the chance of one word in {_WORDS} came out as {probability}")


def _torch() -> Any:
    """torch, imported by name, since a rank starter must run without it."""
    return importlib.import_module("torch")


if __name__ == "__main__":
    main()
