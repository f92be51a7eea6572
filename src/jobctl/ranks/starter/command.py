"""The command that a rank starter runs: the worker, the user's program, or a launcher of that."""

import os
import sys
from pathlib import Path

from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.spec import JobSpec, Program, Shape
from jobctl.ranks.starter.node_dir import ACCELERATE_CONFIG
from jobctl.ranks.starter.place import Place

_CHOSEN_BY_CONFIG = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def rank_command(variables: RankVariables, spec: JobSpec, shape: Shape, place: Place, node_dir: Path) -> list[str]:
    runtime = [sys.executable, str(node_dir / "jobctl.zip")]
    runs_benchmarks = variables.is_evaluation and spec.evaluating and spec.evaluating.has_benchmarks
    if spec.program is None or runs_benchmarks:
        return [*runtime, "work"]
    program = _program_command(spec.program, runtime, variables.code_dir)
    if not shape.launchers:
        return program
    # accelerate would give a lone process no rank, and wants a config for it.
    is_lone_without_config = shape.ranks == 1 and not spec.accelerate
    if spec.program.launcher == "torchrun" or is_lone_without_config:
        return [*runtime, "launch", "torch.distributed.run", *_torchrun_options(shape, place), *program]
    options = _accelerate_options(spec, shape, place, node_dir)
    return [*runtime, "launch", "accelerate.commands.launch", *options, *program]


def _program_command(program: Program, runtime: list[str], code_dir: str | None) -> list[str]:
    if program.function:
        return [*runtime, "function"]
    if program.script is None:
        return [*runtime, "module", str(program.module), *program.args]
    assert code_dir is not None
    interpreter = "bash" if program.script.endswith(".sh") else sys.executable
    return [interpreter, os.path.join(code_dir, program.script), *program.args]


def _torchrun_options(shape: Shape, place: Place) -> list[str]:
    return [
        f"--nnodes={shape.tasks}",
        f"--nproc-per-node={shape.ranks // shape.tasks}",
        f"--node-rank={place.rank}",
        f"--master-addr={os.environ['MASTER_ADDR']}",
        f"--master-port={os.environ['MASTER_PORT']}",
        "--no-python",
    ]


def _accelerate_options(spec: JobSpec, shape: Shape, place: Place, node_dir: Path) -> list[str]:
    options = [f"--num_machines={shape.tasks}", f"--num_processes={shape.ranks}", f"--machine_rank={place.rank}"]
    distributed_type = None
    if spec.accelerate:
        options.append(f"--config_file={node_dir / ACCELERATE_CONFIG}")
        distributed_type = spec.accelerate.get("distributed_type")
    if distributed_type == "DEEPSPEED":
        options.append("--deepspeed_multinode_launcher=standard")
    elif distributed_type not in _CHOSEN_BY_CONFIG and shape.ranks > 1:
        options.append("--multi_gpu")  # which on CPUs starts the ranks all the same
    return [
        *options,
        f"--main_process_ip={os.environ['MASTER_ADDR']}",
        f"--main_process_port={os.environ['MASTER_PORT']}",
        "--rdzv_backend=static",
        "--same_network",
        "--no_python",
    ]
