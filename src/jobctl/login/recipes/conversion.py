"""A recipe in, an experiment and the account of its keys out. Nothing is written."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from jobctl.core.errors import InputError, Problem
from jobctl.core.store import placeholders
from jobctl.core.store.files import Json
from jobctl.login.config import compose, dump
from jobctl.login.config.credentials import is_secret_name
from jobctl.login.config.document import label
from jobctl.login.config.secrets import Secrets
from jobctl.login.config.values import Variables
from jobctl.login.recipes import data, launcher, model, origin, rewards, training
from jobctl.login.recipes.draft import Added, Draft, Installed
from jobctl.login.recipes.ledger import Ledger, Outcome

_ORDER = ("name", "task", "resources", "deepspeed", "accelerate", "training", "rewards", "data", "model")
_SET_FOR_EACH_RANK = r"CUDA_VISIBLE_DEVICES|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
_WANDB = {"wandb_entity": "WANDB_ENTITY", "wandb_project": "WANDB_PROJECT", "wandb_run_group": "WANDB_RUN_GROUP"}
_HEADINGS = {"lost": "Not carried over", "changed": "Carried over with a difference", "unneeded": "Not needed"}


@dataclass(frozen=True)
class Imported:
    file: str | None  # where the experiment was written
    project: str
    experiment: Json
    text: str
    keys: list[Outcome]  # every key of every file that was read
    added: list[Added]
    notes: list[str]

    def report(self) -> list[str]:
        """The lines on all that is not simply carried over."""
        lines = _listing(self.keys, "unneeded")
        if self.added:
            lines.append("Added:")
            lines += [f"  {added.key}: {added.reason}" for added in self.added]
        return lines + _differences(self.keys)


def convert(
    file: Path,
    overrides: Sequence[str],
    installed: Installed,
    *,
    folder: Path,
    accelerate: str | None,
    deepspeed: str | None,
    task: str | None,
    project: str | None,
) -> Imported:
    """The recipe in `file` as an experiment. `folder` is where the experiment's relative paths start."""
    problems: list[Problem] = []
    notes = []
    recipe = Ledger.read(file, problems)
    compose.override(recipe.findings.root, overrides, problems, Secrets())
    _refuse_other_files(recipe)
    if task is None:
        task, evidence = origin.guess_task(recipe, file)
        notes.append(f"the task is taken to be {task}, as {evidence}; else pass --task")
    if project is None:
        project, evidence = origin.guess_project(recipe, file, task)
        notes.append(f"it is read as a recipe for {project}, as {evidence}; else pass --from")
    draft = Draft(recipe, file, folder, project, task, installed, installed.arguments(task), notes)
    if draft.arguments is None:
        notes.append("TRL is not installed for the job's Python, so the names under `training` were not checked")
    draft.set("task", task)
    _convert_name(draft)
    _convert_variables(draft)
    model.convert(draft)
    data.convert(draft)
    if task == "grpo":
        rewards.convert(draft)
    launcher.convert(draft, accelerate, deepspeed)
    model.convert_dtype(draft)
    training.convert(draft)
    recipe.findings.raise_if_any()
    experiment = {key: draft.experiment[key] for key in _ORDER if key in draft.experiment} | draft.experiment
    keys = recipe.outcomes()
    for ledger in draft.others:
        keys += ledger.outcomes()
    text = _comment([f"Imported from {label(file)}.", *_differences(keys)])
    text += _with_blocks(dump.to_yaml(placeholders.to_stored(experiment)))
    return Imported(None, project, experiment, text, keys, draft.added, notes)


def _refuse_other_files(recipe: Ledger) -> None:
    others = {
        "distributed_type": ("an accelerate config", "pass it as --accelerate, after the recipe"),
        "zero_optimization": ("a DeepSpeed config", "pass it as --deepspeed, after the recipe"),
        "base_model": ("an Axolotl config", "import reads those of TRL, the alignment handbook and open-r1"),
        "training": ("an experiment already", "check it with `jobctl plan`"),
    }
    for key, (what, remedy) in others.items():
        if key in recipe and "model_name_or_path" not in recipe:
            raise InputError(Problem(recipe.where(key), f"this is not a recipe, but {what}", remedy))


def _convert_name(draft: Draft) -> None:
    folder = Path(draft.recipe.take("output_dir", "name", default="")).name
    draft.set("name", folder or draft.file.stem)
    if draft.recipe.get("push_to_hub", bool) and "hub_model_id" not in draft.recipe:
        draft.add("training.hub_model_id", draft.get("name"), "the trainer names it after output_dir")
        draft.recipe.unneeded("hub_model_id", "it is empty")


def _convert_variables(draft: Draft) -> None:
    """Sets `env` and `secrets`. A secret's value stays out of the new file."""
    recipe = draft.recipe
    env = recipe.within("env")
    secrets = []
    for name, value in recipe.get("env", Variables, {}).items():
        if re.fullmatch(_SET_FOR_EACH_RANK, name):
            env.unneeded(name, "SLURM and jobctl set it for each rank")
        elif is_secret_name(name):
            secrets.append(name)
            env.changed(name, "secrets", f"its value is not copied; export {name} before submitting")
        else:
            env.carried(name, f"env.{name}")
            draft.set(f"env.{name}", value)
    for key in ("hub_token", "push_to_hub_token"):
        if key in recipe:
            secrets.append("HF_TOKEN")
            recipe.changed(key, "secrets", "its value is not copied; export HF_TOKEN before submitting")
    for key, name in _WANDB.items():
        draft.carry(key, f"env.{name}")
    if secrets:
        draft.set("secrets", list(dict.fromkeys(secrets)))


def _differences(keys: list[Outcome]) -> list[str]:
    return [*_listing(keys, "changed"), *_listing(keys, "lost")]


def _listing(keys: list[Outcome], fate: str) -> list[str]:
    """The keys with this fate, under a heading. Keys with the same reason share a line."""
    by_reason: dict[str | None, list[Outcome]] = {}
    for outcome in keys:
        if outcome.fate == fate:
            by_reason.setdefault(outcome.reason, []).append(outcome)
    if not by_reason:
        return []
    lines = [f"{_HEADINGS[fate]}:"]
    for reason, outcomes in by_reason.items():
        names = ", ".join(outcome.key for outcome in outcomes)
        lines.append(f"  {Path(outcomes[0].where).name}: {names}: {reason}")
    return lines


def _with_blocks(text: str) -> str:
    """The YAML with each text of several lines as a block, so that a template or a prompt can be edited."""
    events = list(yaml.parse(text, Loader=yaml.SafeLoader))
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and "\n" in event.value.strip("\n"):
            event.style = "|"
    return str(yaml.emit(events, allow_unicode=True, width=1000))


def _comment(lines: list[str]) -> str:
    comment = ""
    for line in lines:
        # A key or a file's name may hold a line break, which would end the comment.
        printable = "".join(character if character.isprintable() else "?" for character in line)
        for part in textwrap.wrap(printable, 118, subsequent_indent="    ", break_on_hyphens=False):
            comment += f"# {part}\n"
    return comment
