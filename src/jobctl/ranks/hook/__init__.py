"""The import hook, which joins a program's Trainer to its run. It needs Python 3.9 and the standard library.

sitecustomize.py calls `on_import` in the program's own Python, for each library that it watches.
"""

from __future__ import annotations

from types import ModuleType


def on_import(module: ModuleType) -> None:
    if module.__name__ == "transformers.trainer":
        from jobctl.ranks.hook import trainer

        trainer.wrap_train(module.Trainer)
    elif module.__name__ == "transformers.training_args":
        from jobctl.ranks.hook import arguments

        arguments.wrap_post_init(module.TrainingArguments)
    else:
        from jobctl.ranks.hook import lightning

        lightning.wrap_fit(module.Trainer, module.Callback)
