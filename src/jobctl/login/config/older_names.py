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
    is_script = any(findings.root.child(key) for key in ("command", "script", "module"))
    if training is None or not isinstance(training.value, dict) or is_script:
        return
    arguments = training.value
    for old_name, reason in _DROPPED.items():
        if arguments.pop(old_name, None):
            findings.notes.append(f"training.{old_name} is left out: {reason}")
    for old_name, new_name in _RENAMED.items():
        if old_name in arguments:
            _rename(arguments, old_name, new_name, findings)
            del arguments[old_name]


def _rename(arguments: dict[str, Node], old_name: str, new_name: str, findings: Findings) -> None:
    old = arguments[old_name]
    new = arguments.get(new_name)
    path = ("training", old_name)
    if old_name == "warmup_ratio" and not _is_share(old):
        findings.add(path, f"training.{old_name} cannot be {old.value}", "give a share of the run below 1")
    elif new is None or _is_unused(new, old_name) or old.origin.is_command_line:
        arguments[new_name] = old
        findings.notes.append(f"training.{old_name} is now {new_name}, and is taken as that")
    elif _contradicts(old, new):
        findings.add(path, f"training.{old_name} is the older name of {new_name}, and they differ", "remove one")


def _is_unused(new: Node, old_name: str) -> bool:
    """Pasted arguments often hold both kinds of warm-up, with the unused one at 0."""
    if new.is_null:
        return True
    return old_name == "warmup_ratio" and _is_zero(new) and not new.origin.is_command_line


def _contradicts(old: Node, new: Node) -> bool:
    if old.is_null or _is_zero(old) or new.origin.is_command_line:
        return False
    return old.value != new.value


def _is_share(node: Node) -> bool:
    if node.is_null:
        return True
    value = typed(str(node.value))
    return type(value) in (int, float) and 0 <= value < 1


def _is_zero(node: Node) -> bool:
    return bool(typed(str(node.value)) == 0)
