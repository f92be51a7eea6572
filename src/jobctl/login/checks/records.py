"""The data's records: all of a small source, and the start of a large one."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.core.catalog import METRICS, REWARDS, TASKS, input_key
from jobctl.core.data import Record, conformed
from jobctl.core.data.formats import Reader
from jobctl.core.data.forms import ModelTraits
from jobctl.core.data.labels import LabelSet
from jobctl.core.data.locating import files_named
from jobctl.core.data.recipe import Recipe
from jobctl.core.errors import InputError, Problem
from jobctl.core.examples.templates import TemplateCheck
from jobctl.core.store.spec import SMALL_DATA_BYTES, DataFile, DataSource
from jobctl.login.config.document import label
from jobctl.login.config.load import LoadedExperiment

_LARGE_FILES = 10  # that are read, of a large source
_LARGE_ROWS = 200  # of each of those
_MOST_RENDERED = 300  # of a file, and then only conversations of a new shape
_NEED_NO_ANSWER = ("regex", "think_format", "length")


class Templates(NamedTuple):
    for_text: TemplateCheck
    for_images: TemplateCheck


class Row(NamedTuple):
    where: str
    raw: Record
    record: Record


@dataclass
class CheckedSet:
    """What was read of the training data, or of an evaluation set."""

    rows: list[Row] = field(default_factory=list)
    firsts: dict[str, Record] = field(default_factory=dict)  # of each file that is sound
    is_whole: bool = True


class RecordCheck:
    def __init__(
        self, loaded: LoadedExperiment, options: Record, model: ModelTraits, templates: Templates | None
    ) -> None:
        """`options` are those of `data`. `templates` is None if the tokenizer is not known."""
        self._loaded = loaded
        self._findings = loaded.findings
        self._options = options
        self._model = model
        self._templates = templates
        self._seen_labels = LabelSet()

    def run(self) -> CheckedSet:
        """Returns the training data, or the prompts."""
        loaded = self._loaded
        data = loaded.experiment.data
        training = self._check_set(loaded.inputs.train_data, data.labels, evaluating=False)
        labels = data.labels
        if not labels and training.is_whole:
            labels = list(self._seen_labels.first_seen_at)
        evaluation: dict[str, Record] = {}
        for sources in loaded.inputs.eval_data.values():
            evaluation |= self._check_set(sources, labels, evaluating=True).firsts
        if data.holdout:
            evaluation |= training.firsts
        _check_answers(loaded, training.firsts, evaluation)
        return training

    def _check_set(self, sources: list[DataSource], labels: list[str] | None, *, evaluating: bool) -> CheckedSet:
        key = "eval" if evaluating else input_key(self._loaded.experiment.task)
        if self._findings.has_problem("data", key):
            return CheckedSet(is_whole=False)
        checked = CheckedSet()
        for source in sources:
            own_files = _files_of(source)
            is_small = sum(file.size_bytes for file in own_files) < SMALL_DATA_BYTES
            checked.is_whole &= is_small and bool(own_files)
            if not is_small:
                own_files = own_files[:_LARGE_FILES]
            for file in own_files:
                rows = self._check_file(file, self._recipe(source, labels, evaluating), is_small, evaluating)
                checked.rows += rows
                checked.is_whole &= bool(rows)
                if rows:
                    checked.firsts[label(Path(file.path))] = rows[0].record
        by_form = {conformed.describe(record): name for name, record in checked.firsts.items()}
        if len(by_form) > 1:
            one, other = list(by_form.values())[:2]
            cause = f"its records have another form than those of {one}"
            self._findings.problems.append(Problem(other, cause, "give all files of a set the same form"))
        return checked

    def _recipe(self, source: DataSource, labels: list[str] | None, evaluating: bool) -> Recipe:
        experiment = self._loaded.experiment
        text_field = experiment.training.get("dataset_text_field")
        task = experiment.task or ""
        recipe = Recipe(task, text_field, self._options, source.options, evaluating=evaluating, model=self._model)
        recipe.labels = labels or None
        return recipe

    def _check_file(self, file: DataFile, recipe: Recipe, is_small: bool, evaluating: bool) -> list[Row]:
        """Empty if it is not sound, or cannot be judged here."""
        if file.snapshot:  # it was checked when its run began
            return []
        reader = recipe.reader(file.path, label(Path(file.path)))
        try:
            most_rows = None if is_small else _LARGE_ROWS
            rows = self._fitted(_rows(reader, recipe, most_rows), reader.label)
            if not (evaluating or recipe.labels):
                self._collect_labels(rows)
        except InputError as error:
            self._findings.problems.extend(error.problems)
            return []
        except ImportError as error:
            self._findings.notes.append(f"{reader.label} was not checked, since {error.name} is not installed here")
            return []
        self._note_how_it_is_read(reader, recipe, rows)
        return rows

    def _collect_labels(self, rows: list[Row]) -> None:
        for row in rows:
            if "label" in row.record:
                self._seen_labels.add(row.record["label"], row.where)

    def _fitted(self, rows: list[Row], file: str) -> list[Row]:
        """Templates go by a conversation's shape, so one of each shape tells for the rest."""
        if not (self._templates and rows and conformed.is_chat(rows[0].record)):
            return rows
        check = self._templates.for_text
        if "images" in rows[0].record:
            check = self._templates.for_images
        shapes = set()
        for number, row in enumerate(rows):
            shape = _shape_of(row.record)
            if number < _MOST_RENDERED or shape not in shapes:
                check.require_whole(row.record, row.where)
            shapes.add(shape)
        with_tools = next((row for row in rows if row.record.get("tools", "null") != "null"), None)
        if with_tools and check.ignores_tools(with_tools.record):
            self._findings.notes.append(f"{file} describes tools, which the chat template does not show the model")
        return [Row(row.where, row.raw, check.adapted(row.record)) for row in rows]

    def _note_how_it_is_read(self, reader: Reader, recipe: Recipe, rows: list[Row]) -> None:
        notes = self._findings.notes
        if reader.assumed_header:
            names = ", ".join(reader.assumed_header)
            notes.append(f"{reader.label} seems to have no header, so its columns are taken as {names}")
        if reader.header_line:
            notes.append(f"{reader.label} has its header on line {reader.header_line}; the title above it is left out")
        if not recipe.rules.made:  # then the first row tells for all
            rows = rows[:1]
        for row in rows:
            note = recipe.note_on_unread_columns(row.raw, row.where)
            if note:
                notes.append(note)
                return


def _files_of(source: DataSource) -> list[DataFile]:
    """A hub dataset that `prefetch` has saved can be read too."""
    saved = source.options.get("saved")
    if not saved:
        return source.files
    return [DataFile.at(path) for path in files_named(saved, any_format=False)]


def _rows(reader: Reader, recipe: Recipe, most: int | None) -> list[Row]:
    """Empty if the user's own functions make them, since those run only in the job."""
    read = list(itertools.islice(reader, most))
    if not read:
        raise InputError(Problem(reader.label, "this file has no records", "add some, or leave it out"))
    if recipe.runs_own_code:
        for where, raw in read:
            recipe.mapped(raw, where)
        return []
    folder = os.path.dirname(reader.path)
    rows = []
    for where, raw in read:
        record = recipe.apply(raw, where, folder)
        if record:
            rows.append(Row(where, raw, record))
    return rows


def _shape_of(record: Record) -> tuple[object, ...]:
    """All that a chat template may branch on."""
    shape: list[object] = [record.get("tools") == "null"]
    for column in conformed.TURN_COLUMNS:
        for turn in record.get(column, []):
            content = turn["content"]
            shape.append((turn["role"], bool(content), "</think>" in content, len(turn.get("tool_calls", ())), *turn))
    return tuple(shape)


def _check_answers(loaded: LoadedExperiment, training: dict[str, Record], evaluation: dict[str, Record]) -> None:
    """That the first record of each file has what rewards and metrics compare the generations with."""
    rewards = [reward["name"] for reward in loaded.experiment.rewards if _compares_with_answer(reward)]
    metrics = _generating_metrics(loaded)
    for file, record in (training | evaluation).items():
        comparing = []
        if file in training and TASKS[str(loaded.experiment.task)].rewarded:
            comparing += rewards
        if file in evaluation:
            if "reward" in metrics:
                comparing += rewards
            comparing += [name for name in metrics if name != "reward"]
        if file in evaluation and metrics and conformed.prompt_of(record) is None:
            form = conformed.describe(record)
            cause = f"{metrics[0]} needs a prompt to generate from, and these records have {form}"
            loaded.findings.problems.append(Problem(file, cause, "give them prompt and completion, or messages"))
        elif comparing and conformed.reference_of(record) is None:
            cause = f"{comparing[0]} needs an answer to compare with"
            loaded.findings.problems.append(Problem(file, cause, "add the column answer, or map it with data.columns"))


def _compares_with_answer(reward: Record) -> bool:
    return reward["name"] in REWARDS and reward["name"] not in _NEED_NO_ANSWER and "text" not in reward


def _generating_metrics(loaded: LoadedExperiment) -> list[str]:
    task = str(loaded.experiment.task)
    if task == "classification":
        return []
    names = loaded.experiment.evaluation.metrics or TASKS[task].default_metrics
    return [name for name in names if name in METRICS and METRICS[name].generates]
