"""The two settings that jobctl gives a program's TrainingArguments."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from jobctl.core.store import files, rank_variables, train_calls
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.ranks.hook import joining


def wrap_post_init(arguments_class: Any) -> None:
    post_init = arguments_class.__post_init__

    @functools.wraps(post_init)
    def post_init_in_run(args: Any) -> None:
        if rank_variables.is_in_a_rank():
            _adjust(args, RankVariables.read())
        post_init(args)

    arguments_class.__post_init__ = post_init_in_run


def _adjust(args: Any, variables: RankVariables) -> None:
    if variables.deepspeed_config and not args.deepspeed:  # now, since ZeRO-3 shards the model as it is loaded
        args.deepspeed = str(variables.deepspeed_config)
    if hasattr(args, "overwrite_output_dir") and _holds_only_our_start(args.output_dir, variables):
        args.overwrite_output_dir = True


def _holds_only_our_start(output_dir: str | None, variables: RankVariables) -> bool:
    """Whether an earlier attempt has left logs but no checkpoint there. transformers' examples refuse such a folder."""
    if output_dir is None:
        return False
    path = joining.lasting_name(output_dir)
    calls = train_calls.read_all(Run.open(variables.run_dir))
    if not any(call.output_dir == path and call.attempt != variables.attempt for call in calls):
        return False
    return not any(name.startswith("checkpoint-") for name in files.names_in(Path(output_dir)))
