"""Data sources: the files that a path, pattern or folder stands for, or else a dataset on the hub."""

import json
import os
from pathlib import Path

from jobctl.core.data.formats import FORMATS, format_of
from jobctl.core.data.locating import files_named
from jobctl.core.errors import suggest
from jobctl.core.locations import is_local
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.login.config.document import KeyPath, label
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.missing import report_missing
from jobctl.login.config.schema import Source

ANYWHERE = "/"  # among the paths that are made later, after a stage that is a script
_OPTIONS = ("weight", "format", "header", "delimiter", "quoted", "columns", "preprocess", "system_prompt")
_SPLITS_FILE = "dataset_dict.json"  # of a dataset that `datasets` has saved


def path_of_set(name: str) -> KeyPath:
    """The key of an evaluation set. A lone set has the empty name."""
    if name:
        return ("data", "eval", name)
    return ("data", "eval")


def path_of_source(path: KeyPath, index: int, count: int) -> KeyPath:
    if count > 1:
        return (*path, index)
    return path


def folders_of_stages(made_later: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(start for start in made_later if start != ANYWHERE)


class SourceReader:
    def __init__(self, findings: Findings, made_later: tuple[str, ...], *, any_format: bool) -> None:
        """`any_format` is for a program of the user's, which reads the files itself."""
        self._findings = findings
        self._made_later = made_later
        self._any_format = any_format

    def read(self, sources: list[Source], path: KeyPath) -> list[DataSource]:
        located = []
        for index, source in enumerate(sources):
            where = path_of_source(path, index, len(sources))
            if path[1] == "eval":
                self._require_split(source, path, where)
            data_source = self._locate(source, where)
            if data_source:
                located.append(data_source)
        weighted = [source for source in sources if source.weight is not None]
        if weighted and len(weighted) < len(sources):
            cause = f"only some sources of {dotted(path)} have a weight"
            self._findings.add(path, cause, "give each a weight, or none")
        return located

    def _require_split(self, source: Source, path: KeyPath, where: KeyPath) -> None:
        """The default is `train`, which nobody means to evaluate on."""
        if source.split is not None:
            return
        if _has_splits(source):
            kind = "saved"
        elif not is_local(source.name):
            kind = "hub"
        else:
            return
        cause = f"{dotted(path)} names the {kind} dataset {source.name}, but no split of it"
        self._findings.add(where, cause, f"write {{name: {source.name}, split: test}}")

    def _locate(self, source: Source, where: KeyPath) -> DataSource | None:
        options = _options_of(source)
        fraction = source.fraction or 1.0
        if not is_local(source.name):
            split = source.split or "train"
            return DataSource(source.name, [], source.config, split, source.revision, fraction, options)
        if source.name.startswith(self._made_later):
            name, files = self._made_by_a_stage(source)
            return DataSource(name, files, fraction=fraction, options=options | {"late": True})
        if source.config or source.revision or (source.split and not _has_splits(source)):
            self._findings.add(where, "config, split and revision are for hub datasets", "name the file itself")
            return None
        return DataSource(source.name, self._files_of(source, where), fraction=fraction, options=options)

    def _made_by_a_stage(self, source: Source) -> tuple[str, list[DataFile]]:
        """Its path, and the files that are there already."""
        name = source.name
        if source.split:
            name = os.path.join(name, source.split)
        files = [DataFile.at(path) for path in files_named(name, self._takes_any_file(source))]
        if not files and not name.startswith(folders_of_stages(self._made_later)):
            self._findings.notes.append(f"{label(Path(name))} is not there yet, so an earlier stage must write it")
        return name, files

    def _takes_any_file(self, source: Source) -> bool:
        return self._any_format or bool(source.format)

    def _files_of(self, source: Source, where: KeyPath) -> list[DataFile]:
        name = source.name
        if _has_splits(source) and not self._any_format:
            split = source.split or "train"
            splits = json.loads(Path(name, _SPLITS_FILE).read_bytes())["splits"]
            if split not in splits:
                self._findings.add(where, f"{label(Path(name))} has no split {split}", suggest(split, splits))
                return []
            name = os.path.join(name, split)
        return self._checked_files(name, where, self._takes_any_file(source))

    def _checked_files(self, name: str, where: KeyPath, any_format: bool) -> list[DataFile]:
        findings = self._findings
        paths = files_named(name, any_format)
        if not paths and os.path.isdir(name):
            cause = f"{dotted(where[:2])}: {label(Path(name))} has no data files"
            findings.add(where, cause, "name the data file itself")
        elif not paths:
            report_missing(where[:2], name, findings, where)
        for path in paths:
            if not os.access(path, os.R_OK):
                findings.add(where, f"{label(Path(path))} cannot be read", "check its permissions")
            elif not any_format and not format_of(path):
                remedy = f"save it as {', '.join(FORMATS)}; or write {{name: …, format: csv}}"
                findings.add(where, f"the format of {label(Path(path))} is not known", remedy)
        return [DataFile.at(path) for path in paths]


def _has_splits(source: Source) -> bool:
    return os.path.isfile(os.path.join(source.name, _SPLITS_FILE))


def _options_of(source: Source) -> Json:
    options = {name: getattr(source, name) for name in _OPTIONS}
    return {name: value for name, value in options.items() if value is not None}
