"""The device, the process group and the precision."""

import os
import sys
from datetime import timedelta

import torch

from jobctl.core.store import files
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat, fsdp, ranks


def set_up(context: RankContext, gpus_per_node: int, *, with_deepspeed: bool) -> bool:
    """Joins the other ranks. Returns whether they run on GPUs."""
    spec = context.spec
    on_gpu = spec.device != "cpu" and gpus_per_node > 0 and torch.cuda.is_available()
    if spec.device == "cuda" and gpus_per_node > 0 and not on_gpu:
        raise Failure(
            "cuda_mismatch",
            f"GPUs were allocated, but torch {torch.__version__} sees none. Install a CUDA build of torch "
            "that fits the driver, or set device: cpu in the profile.",
        )
    if spec.training.get("use_liger_kernel") and context.eval_step is None and not on_gpu:
        raise Failure("cuda_mismatch", "training.use_liger_kernel needs a GPU, and this run is on CPUs; remove it")
    if on_gpu:
        _take_gpu()
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    backend = _backend(context, on_gpu)
    timeout = _timeout(context)
    if with_deepspeed:
        import deepspeed  # slow to import

        if not on_gpu:
            # The shared-memory op takes a minute to compile, and asking whether it could be, over a second.
            compat.replace(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timeout)
    else:
        # For a lone rank too, or Trainer would spread it over every GPU in sight.
        torch.distributed.init_process_group(backend, timeout=timeout)
    if context.rank == 0:
        name = "cpu"
        if on_gpu:
            name = torch.cuda.get_device_name()
        files.write_json(context.log_dir / "device.json", {"name": name, "cuda": torch.version.cuda})
    return on_gpu


def keep_every_nth_rank(context: RankContext, count: int) -> None:
    """Makes a new process group of every `count`th rank, numbered anew. The other ranks are left without one."""
    dist = torch.distributed
    backend = dist.get_backend()
    store = dist.PrefixStore("kept", ranks.store())
    ranks.wait_for_all()
    dist.destroy_process_group()
    if context.rank % count != 0:
        return
    context.renumber(context.rank // count, context.world_size // count)
    os.environ["LOCAL_WORLD_SIZE"] = str(int(os.environ["LOCAL_WORLD_SIZE"]) // count)
    dist.init_process_group(
        backend, store=store, timeout=_timeout(context), rank=context.rank, world_size=context.world_size
    )


def tear_down() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def precision(training: files.Json, on_gpu: bool) -> dict[str, bool]:
    """The trainer's `bf16` and `fp16`: the user's, else bf16 from Ampere on, fp16 on older GPUs and fp32 on a CPU."""
    bf16 = training.get("bf16")
    fp16 = training.get("fp16")
    if on_gpu and bf16 is None:
        if fp16 is None:
            bf16 = is_ampere_or_later()
            fp16 = not bf16
        elif fp16 is False:
            bf16 = is_ampere_or_later()
    return {"bf16": bool(bf16), "fp16": bool(fp16)}


def is_ampere_or_later() -> bool:
    """Whether this rank's GPU has bf16 and FlashAttention."""
    major_version, _ = torch.cuda.get_device_capability()
    return bool(major_version >= 8)


def _backend(context: RankContext, on_gpu: bool) -> str:
    if not on_gpu:
        return "gloo"
    if context.eval_step is None and fsdp.is_asked_for(context.spec.accelerate):
        # FSDP sums the norms of offloaded gradients on the CPU, and gathers what it saves there.
        return "cuda:nccl,cpu:gloo"
    return "nccl"


def _timeout(context: RankContext) -> timedelta:
    return timedelta(seconds=context.spec.training.get("ddp_timeout", 1800))


def _take_gpu() -> None:
    index = int(os.environ["LOCAL_RANK"])
    visible = torch.cuda.device_count()
    if visible == 1:  # the site shows each task only its own GPU
        index = 0
        os.environ["LOCAL_RANK"] = "0"
    if index >= visible:
        raise Failure("config_mismatch", f"this node runs more ranks than its {visible} GPUs; lower resources")
    torch.cuda.set_device(index)
