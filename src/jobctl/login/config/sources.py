"""Data sources: the files that a path, pattern or folder stands for, or else a dataset on the hub."""

import json
import os
from pathlib import Path

from jobctl.core.data.formats import FORMATS, format_of
from jobctl.core.data.locating import files_named
from jobctl.core.errors import suggest
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.login.config.document import KeyPath, label
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.inputs import report_missing
from jobctl.login.config.schema import Source

_OPTIONS = ("weight", "format", "header", "delimiter", "quoted", "columns", "preprocess", "system_prompt")


def read(
    sources: list[Source], path: KeyPath, findings: Findings, made_later: tuple[str, ...], *, any_format: bool
) -> list[DataSource]:
    found = []
    for index, source in enumerate(sources):
        where = (*path, index) if len(sources) > 1 else path
        options = {name: value for name in _OPTIONS if (value := getattr(source, name)) is not None}
        fraction, has_splits = source.fraction or 1.0, os.path.isfile(os.path.join(source.name, "dataset_dict.json"))
        if (has_splits or not os.path.isabs(source.name)) and source.split is None and path[1] == "eval":
            cause = (
                f"{dotted(path)} names the {'saved' if has_splits else 'hub'} dataset {source.name}, but no split of it"
            )
            findings.add(where, cause, f"write {{name: {source.name}, split: test}}")
        if not os.path.isabs(source.name):
            found.append(
                DataSource(source.name, [], source.config, source.split or "train", source.revision, fraction, options)
            )
        elif source.name.startswith(made_later):
            late = os.path.join(source.name, source.split) if source.split else source.name
            present = [DataFile.at(each) for each in files_named(late, any_format or bool(source.format))]
            found.append(DataSource(late, present, fraction=fraction, options=options | {"late": True}))
            if not present and not late.startswith(tuple(each for each in made_later if each != "/")):
                findings.notes.append(f"{label(Path(late))} is not there yet, so an earlier stage must write it")
        elif source.config or source.revision or (source.split and not has_splits):
            findings.add(where, "config, split and revision are for hub datasets", "name the file itself")
        else:
            name = _split_of(source, where, findings) if has_splits and not any_format else source.name
            files = _files(name, where, findings, any_format or bool(source.format)) if name else []
            found.append(DataSource(source.name, files, fraction=fraction, options=options))
    if len({source.weight is None for source in sources}) > 1:
        findings.add(path, f"only some sources of {dotted(path)} have a weight", "give each a weight, or none")
    return found


def _split_of(source: Source, where: KeyPath, findings: Findings) -> str | None:
    split, splits = source.split or "train", json.loads(Path(source.name, "dataset_dict.json").read_bytes())["splits"]
    if split not in splits:
        findings.add(where, f"{label(Path(source.name))} has no split {split}", suggest(split, splits))
    return os.path.join(source.name, split) if split in splits else None


def _files(name: str, where: KeyPath, findings: Findings, any_format: bool) -> list[DataFile]:
    paths = files_named(name, any_format)
    if not paths and os.path.isdir(name):
        findings.add(where, f"{dotted(where[:2])}: {label(Path(name))} has no data files", "name the data file itself")
    elif not paths:
        report_missing(where[:2], name, findings, where)
    for path in paths:
        if not os.access(path, os.R_OK):
            findings.add(where, f"{label(Path(path))} cannot be read", "check its permissions")
        elif not any_format and not format_of(path):
            remedy = f"save it as {', '.join(FORMATS)}; or write {{name: …, format: csv}}"
            findings.add(where, f"the format of {label(Path(path))} is not known", remedy)
    return [DataFile.at(path) for path in paths]
