"""What `jobctl init` writes: a profile from the cluster's layout, and an experiment that downloads nothing."""

import itertools
import json
import os
import re
import sys
from collections import Counter

from jobctl.core.backends.layout import Layout, Nodes, Partition
from jobctl.core.units import short_duration
from jobctl.login.checks.misfits import in_partition
from jobctl.login.config.schema import Resources

_FOR_SHORT_JOBS = re.compile(r"debug|dev|test|interactive|viz", re.I)
_GPU_MEMORY = re.compile(r"(?<!\d)(16|32|40|48|64|80|94|96|141)g", re.I)
_MODEL = {
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_EXPERIMENT = """\
# A first run, which downloads nothing: a tiny model learns to add.
# For a real one, set model to {{name: Qwen/Qwen2.5-0.5B}}, say, and name your own data.
cluster: {cluster}
task: sft
model: {{name: ./first/model, from_scratch: true}}
data: {{train: first/sums.jsonl, holdout: 32}}
training:
  learning_rate: 3e-3
  max_steps: 40
  save_steps: 20
  per_device_train_batch_size: 16
deepspeed: zero2
resources: {{nodes: 1, gpus_per_node: {gpus}, time: 10m}}
"""


def profile(name: str, layout: Layout) -> str:
    account = layout.default_account
    if not account and layout.associations:
        account = layout.associations[0].account
    usable = [partition for partition in layout.partitions if _is_usable(partition, account, layout)]
    chosen = max(usable or layout.partitions, key=_merit)
    lines = [
        f"# {name}, as sinfo and sacctmgr describe it. `jobctl doctor` tests these settings in a job.",
        "resources:",
        *(f"  # {_summary(partition)}" for partition in usable),
        f"  partition: {_yaml_word(chosen.name)}",
        *_account_lines(account, layout),
        *_gpu_lines(chosen),
        *_machine_lines(layout),
    ]
    return "".join(f"{line}\n" for line in lines)


def first_experiment(name: str, layout: Layout) -> dict[str, str]:
    """The text of each file, by its name."""
    gpus = 1 if any(nodes.gpus for nodes in _all_nodes(layout)) else 0
    sums = [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a, b in itertools.product(range(20), repeat=2)]
    return {
        "first.yaml": _EXPERIMENT.format(cluster=_yaml_word(name), gpus=gpus),
        "first/sums.jsonl": "".join(json.dumps(row) + "\n" for row in sums),
        "first/model/config.json": json.dumps(_MODEL, indent=1) + "\n",
        "first/model/tokenizer_config.json": '{"tokenizer_class": "ByT5Tokenizer"}\n',  # bytes need no vocabulary
    }


def _account_lines(account: str | None, layout: Layout) -> list[str]:
    lines = []
    if account:
        line = f"  account: {_yaml_word(account)}"
        others = sorted({association.account for association in layout.associations} - {account})
        if others:
            line += f"  # or {', '.join(others)}"
        lines.append(line)
    allowed_qos = set()
    for association in layout.associations:
        if association.account == account:
            allowed_qos.update(association.qos)
    if len(allowed_qos) > 1:
        lines.append(f"  # qos: {' | '.join(sorted(allowed_qos))}")
    return lines


def _gpu_lines(partition: Partition) -> list[str]:
    nodes = max(partition.nodes, key=lambda nodes: (bool(nodes.gpus), nodes.count), default=None)  # the typical ones
    if nodes is None or _gpus_per_node(nodes) == 0:
        return [
            "  gpus_per_node: 0",
            "# SLURM lists no GPUs. If nodes come whole with theirs, set gpus_per_node, and:",
            "# gpu_request: none",
        ]
    gpus = _gpus_per_node(nodes)
    gpu_type = max(nodes.gpus, key=lambda name: nodes.gpus[name])
    lines = [f"  gpus_per_node: {gpus}", f"  cpus_per_gpu: {max(1, nodes.cpus // gpus)}"]
    if not gpu_type:
        return lines
    lines.insert(0, f"  gpu_type: {_yaml_word(gpu_type)}")
    size = _GPU_MEMORY.search(" ".join([gpu_type, *nodes.features]))  # sites often name it among a node's features
    if size:
        lines.append(f"gpu_types: {{{_yaml_word(gpu_type)}: {{memory_gib: {size[1]}}}}}")
    return lines


def _machine_lines(layout: Layout) -> list[str]:
    lines = []
    if all(nodes.is_this_machine for nodes in _all_nodes(layout)):
        if not os.path.exists("/dev/nvidiactl"):
            lines.append("device: cpu  # the nodes are this machine, which has no GPU")
        lines.append("interface: lo")
    else:
        lines.append("# interface: ib0  # of the fast network")
    lines.append(f"# python: {sys.executable}  # or venv, uv, conda or container; and modules: [cuda]")
    if os.environ.get("SCRATCH"):
        lines.append("scratch: ${env:SCRATCH}/jobctl")
    else:
        lines.append("# scratch: /scratch/you/jobctl  # for checkpoints")
    return lines


def _all_nodes(layout: Layout) -> list[Nodes]:
    nodes = []
    for partition in layout.partitions:
        nodes += partition.nodes
    return nodes


def _gpus_per_node(nodes: Nodes) -> int:
    return sum(nodes.gpus.values())


def _is_usable(partition: Partition, account: str | None, layout: Layout) -> bool:
    if not partition.nodes:
        return False
    misfits = in_partition(Resources(account=account), partition, layout, counts_gpus=False)
    return not misfits


def _merit(partition: Partition) -> tuple[bool, bool, bool, bool, int]:
    """A sort key under which the best partition for training is the greatest."""
    gpus = sum(nodes.count * _gpus_per_node(nodes) for nodes in partition.nodes)
    is_for_long_jobs = not _FOR_SHORT_JOBS.search(partition.name)
    return gpus > 0, not partition.preemptable, is_for_long_jobs, partition.is_default, gpus


def _summary(partition: Partition) -> str:
    gpus = Counter[str]()
    for nodes in partition.nodes:
        gpus.update({gpu_type or "GPU": count * nodes.count for gpu_type, count in nodes.gpus.items()})
    parts = [f"{count} {gpu_type}" for gpu_type, count in gpus.items()] or ["no GPUs"]
    if partition.max_time_s:
        parts.append(f"up to {short_duration(partition.max_time_s)}")
    if partition.preemptable:
        parts.append("preemptable")
    return f"{partition.name}: {', '.join(parts)}"


def _yaml_word(text: str) -> str:
    """The text, in quotes if YAML would not read it as it stands."""
    if re.fullmatch(r"[A-Za-z][\w.-]*", text) and text.lower() != "null":
        return text
    return json.dumps(text)
