"""The command that a rank starter runs: the worker, the user's program, or a launcher of that."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from jobctl.core.catalog import launchers
from jobctl.core.catalog.launchers import Launch, Rendezvous
from jobctl.core.store import files
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.spec import JobSpec, Program, Shape
from jobctl.ranks.starter import batch_script
from jobctl.ranks.starter.node_dir import ACCELERATE_CONFIG
from jobctl.ranks.starter.place import Place

_CHOSEN_BY_CONFIG = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def rank_command(variables: RankVariables, spec: JobSpec, shape: Shape, place: Place, node_dir: Path) -> Launch:
    runtime = [sys.executable, str(node_dir / "jobctl.zip")]
    runs_benchmarks = variables.is_evaluation and spec.evaluating and spec.evaluating.has_benchmarks
    if spec.program is None or runs_benchmarks:
        return Launch([*runtime, "work"], {})
    program = _program_command(spec.program, runtime, variables.code_dir)
    if spec.batch or not shape.launchers:
        return Launch(program, {})
    rendezvous = _rendezvous(shape, place, node_dir)
    if spec.program.launcher == "own":
        return launchers.on_one_node(program, rendezvous)
    # accelerate would give a lone process no rank, and wants a config for it.
    is_lone_without_config = shape.ranks == 1 and not spec.accelerate
    if spec.program.launcher == "torchrun" or is_lone_without_config:
        options = [*launchers.torchrun_options(rendezvous, {}), "--no-python"]
        return Launch([*runtime, "launch", "torch.distributed.run", *options, *program], {})
    options = _accelerate_options(spec, shape, place, node_dir)
    return Launch([*runtime, "launch", "accelerate.commands.launch", *options, *program], {})


def _program_command(program: Program, runtime: list[str], code_dir: str | None) -> list[str]:
    if program.function:
        return [*runtime, "function"]
    if program.command:
        return [*program.command, *program.args]
    if program.script is None:
        return [*runtime, "module", str(program.module), *program.args]
    assert code_dir is not None
    script = os.path.join(code_dir, program.script)
    if program.batch:
        return batch_script.command(script, program.args)
    interpreter = "bash" if script.endswith(".sh") else sys.executable
    return [interpreter, script, *program.args]


def _rendezvous(shape: Shape, place: Place, node_dir: Path) -> Rendezvous:
    ranks_per_node = shape.ranks // shape.tasks
    hostfile = node_dir / "hostfile"  # without ssh, DeepSpeed only counts its lines
    files.write_text(hostfile, "".join(f"node{number} slots={ranks_per_node}\n" for number in range(shape.tasks)))
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = os.path.expanduser(os.environ.get("HF_HOME", f"{cache}/huggingface"))
    return Rendezvous(
        nodes=shape.tasks,
        ranks_per_node=ranks_per_node,
        node_rank=str(place.rank),
        address=os.environ["MASTER_ADDR"],
        port=os.environ["MASTER_PORT"],
        hostfile=str(hostfile),
        has_default_accelerate_config=os.path.isfile(f"{hub_home}/accelerate/default_config.yaml"),
    )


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
