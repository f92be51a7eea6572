"""Patches and private names of other libraries fail loudly if their target is gone."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import compat

OF_NAMED_TUPLES = ("_asdict", "_fields", "_replace")


def is_private_to_another(node):
    if not isinstance(node, ast.Attribute) or node.attr in OF_NAMED_TUPLES:
        return False
    is_private = node.attr.startswith("_") and not node.attr.startswith("__")
    return is_private and ast.unparse(node.value) not in ("self", "super()", "os")  # os._exit is public


def test_the_worker_reaches_private_names_only_through_compat():
    uses = []
    for path in Path(compat.__file__).parent.rglob("*.py"):
        if path.name == "tracer.py":  # which is sent as text, and so cannot import compat
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if is_private_to_another(node):
                uses.append(f"{path.name}:{node.lineno}: {ast.unparse(node)}")
    assert uses == []


def test_a_name_that_is_gone_is_neither_read_nor_set():
    library = SimpleNamespace()
    with pytest.raises(Failure, match="has no _step in the installed version"):
        compat.get(library, "_step")
    with pytest.raises(Failure, match="has no _step in the installed version"):
        compat.replace(library, "_step", 1)
    assert vars(library) == {}


def test_a_users_loss_is_refused_by_a_trainer_that_would_ignore_it():
    from jobctl.ranks.worker.tasks.base import Task

    task = SimpleNamespace(trainer=SimpleNamespace())
    with pytest.raises(Failure, match="has no compute_loss_func"):
        Task.use_loss(task, print)


def test_grpo_fails_if_trl_loads_its_reference_in_another_way(monkeypatch):
    import trl.trainer.grpo_trainer

    from jobctl.ranks.worker.tasks.grpo import Grpo

    task = SimpleNamespace(args=SimpleNamespace(beta=0.1), settings={"lora": None})
    with pytest.raises(Failure, match="loads its reference model in another way"), Grpo._own_reference(task):
        pass
    monkeypatch.delattr(trl.trainer.grpo_trainer, "create_model_from_path")
    with pytest.raises(Failure, match="has no create_model_from_path"), Grpo._own_reference(task):
        pass


def test_a_hook_for_a_method_that_the_trainer_lacks_fails():
    from jobctl.ranks.worker.trainer import TrainerHooks, with_mixins

    with pytest.raises(Failure, match="has no _get_output_dir"):
        with_mixins(type("Trainer", (), {}), TrainerHooks)
