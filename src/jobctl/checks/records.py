"""The data's records: all of a small source, and the start of a large one."""

import itertools
import os
from pathlib import Path

from jobctl.catalog import sft_records
from jobctl.errors import InputError
from jobctl.experiment.document import label
from jobctl.experiment.load import Loaded
from jobctl.runs.spec import SMALL_DATA_BYTES, DataSource

_LARGE_FILES, _LARGE_LINES = 10, 200


def check(loaded: Loaded, sources: list[DataSource]) -> None:
    text_field = str(loaded.experiment.training.get("dataset_text_field") or "text")
    has_chat = False
    for source in sources:
        small = source.size_bytes < SMALL_DATA_BYTES
        for file in source.files if small else source.files[:_LARGE_FILES]:
            try:
                with open(file.path, "rb") as lines:
                    start = itertools.islice(lines, None if small else _LARGE_LINES)
                    for record in sft_records.read_records(start, label(Path(file.path)), text_field):
                        has_chat |= sft_records.is_chat(record)
            except InputError as error:
                loaded.findings.problems.extend(error.problems)
    if has_chat and _lacks_chat_template(loaded):
        cause = "the data are conversations, but the tokenizer has no chat template"
        loaded.findings.add(("model",), cause, "set model.chat_template to a Jinja file")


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
