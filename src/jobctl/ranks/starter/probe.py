"""What `jobctl doctor` runs on every rank. Each finding is written at once, since the next may hang."""

import importlib.util
import math
import os
import shutil
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from jobctl.core.hub import Hub, Unanswered
from jobctl.core.store import files, packages

_NEEDED = ("torch", "transformers", "trl", "deepspeed", "datasets", "accelerate", "peft")
_MEETING_S, _ROUNDS = 60, 3
_FLOATS = {"cuda": 2**26, "cpu": 2**21}
_WORDS = 16


def main() -> None:
    found: files.Json = {"node": os.environ.get("SLURMD_NODENAME") or socket.gethostname()}
    record = Path(os.environ["JOBCTL_RUN_DIR"], "doctor", f"rank-{os.environ['RANK']}.json")
    for name, probe in (
        ("python", _python),
        ("folders", _folders),
        ("hub", _hub),
        ("gpus", _gpus),
        ("all_reduce", _all_reduce),
        ("triton", _triton),
    ):
        print(f"checking {name}")
        try:
            found[name] = probe()
        except Exception as error:
            found[name] = {"error": f"{type(error).__name__}: {error}".strip().splitlines()[0]}
        files.write_json(record, found)


def _python() -> files.Json:
    versions = packages.installed()
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    return {"executable": sys.executable, "missing": missing} | {
        name: versions.get(name) for name in ("python", "torch")
    }


def _folders() -> files.Json:
    storage, local = Path(os.environ["JOBCTL_CHECKPOINT_DIR"]).parent, os.environ["JOBCTL_NODE_DIR"]
    is_shared = (storage / "doctor-was-here").exists()
    files.write_bytes(storage / f"written-by-{os.environ['RANK']}", b"")
    return {
        "is_shared": is_shared,
        "local_free_gib": shutil.disk_usage(local).free / 2**30,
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
    seen = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {"names": [each.name for each in seen], "memory_gib": seen[0].total_memory / 2**30 if seen else None}


def _all_reduce() -> files.Json:
    torch = _torch()
    device = "cuda" if torch.cuda.is_available() and sys.argv[1] != "cpu" else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist = torch.distributed
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=_MEETING_S))
    ranks, times_s = dist.get_world_size(), []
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
    gbit = 32 * _FLOATS[device] * 2 * (ranks - 1) / ranks / min(times_s[1:]) / 1e9
    return {"backend": backend, "ranks": ranks, "gbit": gbit}


def _triton() -> files.Json:
    """Triton builds each kernel as it is first called, and needs a C compiler and Python's headers for that."""
    torch = _torch()
    if sys.argv[1] == "cpu" or not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return {"compiled": False}
    run_loss_kernel("cuda")
    return {"compiled": True}


def run_loss_kernel(device: str) -> None:
    """Through TRL, which takes its Triton kernel on a GPU."""
    torch = _torch()
    log_probs_of = importlib.import_module("trl.trainer.utils").selective_log_softmax
    logits = torch.zeros(1, 2, _WORDS, device=device)
    chosen = torch.zeros(1, 2, dtype=torch.long, device=device)
    found = log_probs_of(logits, chosen).exp().mean().item()
    if not math.isclose(found, 1 / _WORDS, rel_tol=1e-3):
        raise ArithmeticError(f"the chance of one word in {_WORDS} came out as {found}")


def _torch() -> Any:
    """By name, since a rank starter must run without it."""
    return importlib.import_module("torch")


if __name__ == "__main__":
    main()
