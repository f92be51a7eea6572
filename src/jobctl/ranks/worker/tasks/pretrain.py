"""Causal language modelling: documents joined by the end token, and cut into blocks of max_length."""

import copy
from typing import Any

import datasets

from jobctl.core.data import Record
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker.data import stream
from jobctl.ranks.worker.tasks.sft import Sft


class Pretrain(Sft):
    regroups = False  # its blocks are all of one length

    def own_arguments(self) -> Json:
        if self.spec.training.get("max_length", 1) is None:
            raise Failure("config_mismatch", "task: pretrain needs training.max_length, the length of its blocks")
        return {"packing": False}

    def stream_preparer(self) -> stream.Prepare:
        tokenizer = copy.deepcopy(self.tokenizer)

        def prepare(records: list[Record], left_over: list[int]) -> tuple[list[Record], list[int]]:
            *blocks, rest = self._blocks([*left_over, *self._joined(records, tokenizer)])
            return [{"input_ids": block} for block in blocks], rest

        return prepare

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, None]:
        """The blocks of an evaluation set, of which the last may be short. Training is always streamed."""
        blocks = self._blocks(self._joined(list(rows), processor))
        return datasets.Dataset.from_dict({"input_ids": [block for block in blocks if len(block) > 1]}), None

    def _joined(self, records: list[Record], tokenizer: Any) -> list[int]:
        if "input_ids" in records[0]:
            documents = [record["input_ids"] for record in records]
        else:
            texts = [record[self.args.dataset_text_field] for record in records]
            documents = tokenizer(texts, verbose=False)["input_ids"]
        end_id = tokenizer.eos_token_id
        tokens = []
        for ids in documents:
            tokens += ids
            if end_id is not None and ids[-1:] != [end_id]:
                tokens.append(end_id)
        return tokens

    def _blocks(self, tokens: list[int]) -> list[list[int]]:
        """Blocks of max_length. The last holds what is left over, and may be empty."""
        size = self.args.max_length
        return [tokens[start : start + size] for start in range(0, len(tokens) + 1, size)]
