"""The command that a rank starter runs: the worker, the user's program, or a launcher of that."""

import os
import sys
from pathlib import Path

from jobctl.core.project import paths
from jobctl.core.store.spec import JobSpec, Program, Shape
from jobctl.ranks.starter.node_dir import ACCELERATE_CONFIG
from jobctl.ranks.starter.place import Place

_CHOSEN_BY_CONFIG = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def rank_command(spec: JobSpec, shape: Shape, place: Place, local_dir: Path) -> list[str]:
    runtime = [sys.executable, str(local_dir / "jobctl.zip")]
    benchmarks = "JOBCTL_EVAL_STEP" in os.environ and spec.evaluating and spec.evaluating.has_benchmarks
    if spec.program is None or benchmarks:
        return [*runtime, "work"]
    program = _program(spec.program, runtime)
    if not shape.launchers:
        return program
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    # accelerate would give a lone process no rank, and wants a config for it.
    if spec.program.launcher == "torchrun" or (shape.ranks == 1 and not spec.accelerate):
        layout = [f"--nnodes={shape.tasks}", f"--nproc-per-node={shape.ranks // shape.tasks}"]
        meeting = [f"--node-rank={place.rank}", f"--master-addr={host}", f"--master-port={port}"]
        return [*runtime, "launch", "torch.distributed.run", *layout, *meeting, "--no-python", *program]
    layout = [f"--num_machines={shape.tasks}", f"--num_processes={shape.ranks}", f"--machine_rank={place.rank}"]
    meeting = [f"--main_process_ip={host}", f"--main_process_port={port}", "--rdzv_backend=static", "--same_network"]
    if spec.accelerate:
        layout.append(f"--config_file={local_dir / ACCELERATE_CONFIG}")
    if (kind := (spec.accelerate or {}).get("distributed_type")) == "DEEPSPEED":
        layout.append("--deepspeed_multinode_launcher=standard")
    elif kind not in _CHOSEN_BY_CONFIG and shape.ranks > 1:
        layout.append("--multi_gpu")  # which on CPUs starts the ranks all the same
    return [*runtime, "launch", "accelerate.commands.launch", *layout, *meeting, "--no_python", *program]


def _program(program: Program, runtime: list[str]) -> list[str]:
    if program.function:
        return [*runtime, "function"]
    if program.script is None:
        return [*runtime, "module", str(program.module), *program.args]
    interpreter = "bash" if program.script.endswith(".sh") else sys.executable
    return [interpreter, os.path.join(os.environ[paths.VARIABLE], program.script), *program.args]
