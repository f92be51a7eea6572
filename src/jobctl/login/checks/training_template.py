"""The template that TRL trains with under assistant_only_loss, which must mark the assistant's text."""

import re
from pathlib import Path

from jobctl.login.checks.job_python import JobPython, Unreadable

_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def with_assistant_marks(template: str, python: JobPython) -> str | None:
    """None if there is none. Raises Unreadable if only the job can tell."""
    folder = python.find("trl.chat_templates")
    stored = folder and _stored_as(template, folder)
    if stored:
        for_training = stored.with_stem(f"{stored.stem}_training")
        if for_training.exists():
            return for_training.read_text(encoding="utf-8")
    if _MARKS.search(template):
        return template
    if stored or not (folder and any(folder.glob("*.jinja"))):
        raise Unreadable("TRL chooses the template for assistant_only_loss in the job")
    return None


def _stored_as(template: str, folder: Path) -> Path | None:
    wanted = template.removesuffix("\n")
    same = (path for path in folder.glob("*.jinja") if path.read_text(encoding="utf-8").removesuffix("\n") == wanted)
    return next(same, None)
