"""What `jobctl init` writes: a profile from the cluster's layout, and an experiment that downloads nothing."""

import json
import os
import re
import sys
from collections import Counter

from jobctl.core.backends.layout import Layout, Nodes, Partition
from jobctl.core.units import short_duration
from jobctl.login.checks.misfits import Misfit, in_partition
from jobctl.login.config.schema import Resources

_FOR_SHORT_JOBS = re.compile(r"debug|dev|test|interactive|viz", re.I)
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
    account = layout.default_account or next((each.account for each in layout.associations), None)
    usable = [each for each in layout.partitions if each.nodes and not _is_closed(each, account, layout)]
    partition = max(usable or layout.partitions, key=_merit)
    nodes = _typical(partition)
    gpus = sum(nodes.gpus.values()) if nodes else 0
    lines = [
        f"# {name}, as sinfo and sacctmgr describe it. `jobctl doctor` tests these settings in a job.",
        "resources:",
    ]
    lines += [f"  # {_summary(each)}" for each in usable]
    lines.append(f"  partition: {_word(partition.name)}")
    if account:
        others = sorted({each.account for each in layout.associations} - {account})
        lines.append(f"  account: {_word(account)}" + (f"  # or {', '.join(others)}" if others else ""))
    if len(allowed := sorted({qos for each in layout.associations if each.account == account for qos in each.qos})) > 1:
        lines.append(f"  # qos: {' | '.join(allowed)}")
    if nodes and gpus:
        if kind := max(nodes.gpus, key=nodes.gpus.__getitem__):
            lines.append(f"  gpu_type: {_word(kind)}")
        lines += [f"  gpus_per_node: {gpus}", f"  cpus_per_gpu: {max(1, nodes.cpus // gpus)}"]
        lines += _gpu_memory(kind, nodes)
    else:
        lines += [
            "  gpus_per_node: 0",
            "# SLURM lists no GPUs. If nodes come whole with theirs, set gpus_per_node, and:",
            "# gpu_request: none",
        ]
    is_here = all(group.is_this_machine for each in layout.partitions for group in each.nodes)
    if is_here and not os.path.exists("/dev/nvidiactl"):
        lines += ["device: cpu  # the nodes are this machine, which has no GPU"]
    lines += ["interface: lo"] if is_here else ["# interface: ib0  # of the fast network"]
    lines += [f"# python: {sys.executable}  # or venv, uv, conda or container; and modules: [cuda]"]
    lines += [
        "scratch: ${env:SCRATCH}/jobctl"
        if os.environ.get("SCRATCH")
        else "# scratch: /scratch/you/jobctl  # for checkpoints"
    ]
    return "\n".join([*lines, ""])


def first_experiment(name: str, layout: Layout) -> dict[str, str]:
    """By file name."""
    has_gpus = any(group.gpus for each in layout.partitions for group in each.nodes)
    sums = ({"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(20) for b in range(20))
    return {
        "first.yaml": _EXPERIMENT.format(cluster=_word(name), gpus=int(has_gpus)),
        "first/sums.jsonl": "".join(json.dumps(row) + "\n" for row in sums),
        "first/model/config.json": json.dumps(_MODEL, indent=1) + "\n",
        "first/model/tokenizer_config.json": '{"tokenizer_class": "ByT5Tokenizer"}\n',  # bytes need no vocabulary
    }


def _is_closed(partition: Partition, account: str | None, layout: Layout) -> list[Misfit]:
    return in_partition(Resources(account=account), partition, layout, counts_gpus=False)


def _merit(partition: Partition) -> tuple[bool, bool, bool, bool, int]:
    gpus = sum(group.count * sum(group.gpus.values()) for group in partition.nodes)
    return gpus > 0, not partition.preemptable, not _FOR_SHORT_JOBS.search(partition.name), partition.is_default, gpus


def _typical(partition: Partition) -> Nodes | None:
    return max(partition.nodes, key=lambda group: (bool(group.gpus), group.count), default=None)


def _summary(partition: Partition) -> str:
    gpus = Counter[str]()
    for group in partition.nodes:
        gpus.update({kind or "GPU": count * group.count for kind, count in group.gpus.items()})
    parts = [", ".join(f"{count} {kind}" for kind, count in gpus.items()) or "no GPUs"]
    parts += [f"up to {short_duration(partition.max_time_s)}"] if partition.max_time_s else []
    return f"{partition.name}: {', '.join([*parts, *(['preemptable'] if partition.preemptable else [])])}"


def _gpu_memory(kind: str, nodes: Nodes) -> list[str]:
    """Sites often name it among a node's features."""
    size = re.search(r"(?<!\d)(16|32|40|48|64|80|94|96|141)g", " ".join([kind, *nodes.features]), re.I)
    return [f"gpu_types: {{{_word(kind)}: {{memory_gib: {size[1]}}}}}"] if kind and size else []


def _word(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z][\w.-]*", text) and text.lower() != "null" else json.dumps(text)
