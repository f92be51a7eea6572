"""Trainer arguments that the libraries have renamed or dropped, and that people still paste."""

from jobctl.login.config.document import Node, typed
from jobctl.login.config.findings import Findings

_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "evaluation_steps": "eval_steps",
    "max_seq_length": "max_length",
    "warmup_ratio": "warmup_steps",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
}
_DROPPED = {
    "overwrite_output_dir": "each run has a folder of its own",
    "save_safetensors": "weights are always saved as safetensors",
    "logging_dir": "TensorBoard writes to the run's folder, or to TENSORBOARD_LOGGING_DIR",
}


def translate(findings: Findings) -> None:
    training = findings.root.child("training")
    is_script = any(findings.root.child(key) for key in ("script", "module"))
    if training is None or not isinstance(training.value, dict) or is_script:
        return
    arguments = training.value
    for old, reason in _DROPPED.items():
        if arguments.pop(old, None):
            findings.notes.append(f"training.{old} is left out: {reason}")
    for old, new in _RENAMED.items():
        if (node := arguments.get(old)) is None:
            continue
        if old == "warmup_ratio" and not _is_share(node):
            findings.add(("training", old), f"training.{old} cannot be {node.value}", "give a share of the run below 1")
        elif _counts_over(node, arguments.get(new), old):
            arguments[new] = node
            findings.notes.append(f"training.{old} is now {new}, and is taken as that")
        elif node.value != arguments[new].value and not (
            node.is_null or _is_override(arguments[new]) or _is_zero(node)
        ):
            findings.add(("training", old), f"training.{old} is the older name of {new}, and they differ", "remove one")
        del arguments[old]


def _counts_over(node: Node, other: Node | None, old: str) -> bool:
    """Pasted arguments often hold both kinds of warm-up, with the unused one at 0."""
    unused = other is None or other.is_null or (old == "warmup_ratio" and _is_zero(other) and not _is_override(other))
    return unused or _is_override(node)


def _is_share(node: Node) -> bool:
    return node.is_null or (type(value := typed(str(node.value))) in (int, float) and 0 <= value < 1)


def _is_zero(node: Node) -> bool:
    return bool(typed(str(node.value)) == 0)


def _is_override(node: Node) -> bool:
    return node.origin.where == "command line"
