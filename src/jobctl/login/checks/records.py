"""The data's records: all of a small source, and the start of a large one."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path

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

_LARGE_FILES, _LARGE_ROWS = 10, 200
_MOST_RENDERED = 300  # of a file, and then only conversations of a new shape
_NEED_NO_ANSWER = ("regex", "think_format", "length")


@dataclass(frozen=True)
class Row:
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
        self, loaded: LoadedExperiment, options: Record, model: ModelTraits, templates: dict[bool, TemplateCheck]
    ) -> None:
        """`options` are those of `data`. `templates` are by whether a record has images, and empty if not known."""
        self._loaded, self._findings, self._options = loaded, loaded.findings, options
        self._model, self._templates = model, templates
        self._seen_labels = LabelSet()

    def run(self) -> CheckedSet:
        """Returns the training data, or the prompts."""
        loaded, data = self._loaded, self._loaded.experiment.data
        training = self._check_set(loaded.inputs.train_data, data.labels, evaluating=False)
        labels = data.labels or (list(self._seen_labels.first_seen_at) if training.is_whole else None)
        evaluation: dict[str, Record] = {}
        for sources in loaded.inputs.eval_data.values():
            evaluation |= self._check_set(sources, labels, evaluating=True).firsts
        _check_answers(loaded, training.firsts, evaluation | (training.firsts if data.holdout else {}))
        return training

    def _check_set(self, sources: list[DataSource], labels: list[str] | None, *, evaluating: bool) -> CheckedSet:
        if self._findings.spoils("data", "eval" if evaluating else input_key(self._loaded.experiment.task)):
            return CheckedSet(is_whole=False)
        checked = CheckedSet()
        for source in sources:
            own_files = _files_of(source)
            is_small = sum(file.size_bytes for file in own_files) < SMALL_DATA_BYTES
            checked.is_whole &= is_small and bool(own_files)
            for file in own_files if is_small else own_files[:_LARGE_FILES]:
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
            rows = self._fitted(_rows(reader, recipe, None if is_small else _LARGE_ROWS), reader.label)
            for row in rows if not (evaluating or recipe.labels) else ():
                if "label" in row.record:
                    self._seen_labels.add(row.record["label"], row.where)
        except InputError as error:
            self._findings.problems.extend(error.problems)
            return []
        except ImportError as error:
            self._findings.notes.append(f"{reader.label} was not checked, since {error.name} is not installed here")
            return []
        self._note_how_it_is_read(reader, recipe, rows)
        return rows

    def _fitted(self, rows: list[Row], file: str) -> list[Row]:
        """Templates go by a conversation's shape, so one of each shape tells for the rest."""
        if not (self._templates and rows and conformed.is_chat(rows[0].record)):
            return rows
        check = self._templates["images" in rows[0].record]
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
        may_differ = rows if recipe.rules.made else rows[:1]
        on_columns = (recipe.note_on_unread_columns(row.raw, row.where) for row in may_differ)
        notes.extend(itertools.islice(filter(None, on_columns), 1))


def _files_of(source: DataSource) -> list[DataFile]:
    """A hub dataset that `prefetch` has saved can be read too."""
    saved = source.options.get("saved")
    return [DataFile.at(path) for path in files_named(saved, any_format=False)] if saved else source.files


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
    return [Row(where, raw, record) for where, raw in read if (record := recipe.apply(raw, where, folder))]


def _shape_of(record: Record) -> tuple[object, ...]:
    turns = [turn for column in conformed.TURN_COLUMNS for turn in record.get(column, [])]
    kinds = [
        (turn["role"], bool(turn["content"]), "</think>" in turn["content"], len(turn.get("tool_calls", ())), *turn)
        for turn in turns
    ]
    return record.get("tools") == "null", *kinds


def _check_answers(loaded: LoadedExperiment, training: dict[str, Record], evaluation: dict[str, Record]) -> None:
    """What rewards and metrics compare the generations with."""
    experiment, task = loaded.experiment, loaded.experiment.task or ""
    rewards = [
        each["name"]
        for each in experiment.rewards
        if each["name"] in REWARDS.keys() - _NEED_NO_ANSWER and "text" not in each
    ]
    names = experiment.evaluation.metrics or TASKS[task].default_metrics
    metrics = [name for name in names if name in METRICS and METRICS[name].generates and task != "classification"]
    in_training = rewards if TASKS[task].rewarded else []
    in_evaluation = [*(rewards if "reward" in metrics else []), *(name for name in metrics if name != "reward")]
    for file, record in (training | evaluation).items():
        needs = [*(in_training if file in training else []), *(in_evaluation if file in evaluation else [])]
        if file in evaluation and metrics and conformed.prompt_of(record) is None:
            form = conformed.describe(record)
            cause = f"{metrics[0]} needs a prompt to generate from, and these records have {form}"
            loaded.findings.problems.append(Problem(file, cause, "give them prompt and completion, or messages"))
        elif needs and conformed.reference_of(record) is None:
            cause = f"{needs[0]} needs an answer to compare with"
            loaded.findings.problems.append(Problem(file, cause, "add the column answer, or map it with data.columns"))
