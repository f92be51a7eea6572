"""The data's records: all of a small source, and the start of a large one."""

import itertools
import os
from pathlib import Path

from jobctl.catalog import sft_records
from jobctl.errors import InputError, Problem
from jobctl.experiment.document import label
from jobctl.experiment.inputs import JSONL_SUFFIXES
from jobctl.experiment.load import Loaded
from jobctl.runs.files import Json
from jobctl.runs.spec import SMALL_DATA_BYTES, DataFile, DataSource

_LARGE_FILES, _LARGE_LINES = 10, 200


def check(loaded: Loaded) -> None:
    firsts = [
        record
        for sources in (loaded.inputs.train_data, *loaded.inputs.eval_data.values())
        for record in _check_set(loaded, sources)
    ]
    if any(map(sft_records.is_chat, firsts)) and _lacks_chat_template(loaded):
        cause = "the data are conversations, but the tokenizer has no chat template"
        loaded.findings.add(("model",), cause, "set model.chat_template to a Jinja file")


def _check_set(loaded: Loaded, sources: list[DataSource]) -> list[Json]:
    """Returns the first record of each file that is sound."""
    text_field = str(loaded.experiment.training.get("dataset_text_field") or "text")
    firsts: dict[str, Json] = {}
    for source in sources:
        small = source.size_bytes < SMALL_DATA_BYTES
        for file in filter(_is_fresh, source.files if small else source.files[:_LARGE_FILES]):
            name = label(Path(file.path))
            try:
                with open(file.path, "rb") as lines:
                    start = itertools.islice(lines, None if small else _LARGE_LINES)
                    firsts[name], *_ = sft_records.read_records(start, name, text_field)
            except InputError as error:
                loaded.findings.problems.extend(error.problems)
    by_form = {tuple(record): name for name, record in firsts.items()}
    if len(by_form) > 1:
        one, other = list(by_form.values())[:2]
        loaded.findings.problems.append(
            Problem(
                other, f"its records have another form than those of {one}", "give all files of a set the same form"
            )
        )
    return list(firsts.values())


def _is_fresh(file: DataFile) -> bool:
    """Others were reported already, or checked when the run that is being resumed began."""
    return not file.snapshot and os.access(file.path, os.R_OK) and file.path.lower().endswith(JSONL_SUFFIXES)


def _lacks_chat_template(loaded: Loaded) -> bool:
    """Known only for a tokenizer in a local folder."""
    model = loaded.experiment.model
    folder = Path(model.tokenizer_path or model.name or "")
    settings = folder / "tokenizer_config.json"
    if model.chat_template or loaded.experiment.training.get("chat_template_path") or not folder.is_absolute():
        return False
    if not os.path.isfile(settings) or any(folder.glob("chat_template*")):
        return False
    return b'"chat_template"' not in settings.read_bytes()
