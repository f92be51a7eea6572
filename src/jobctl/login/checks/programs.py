"""Mistakes in a user's command or batch script that would otherwise show after the wait."""

import os
import re
from collections.abc import Iterator

from jobctl.core.backends.commands import CommandMissing
from jobctl.core.backends.submitting import Refused
from jobctl.core.catalog import launchers
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError, closest_name
from jobctl.core.store import placeholders
from jobctl.core.store.spec import JobSpec
from jobctl.login.checks.cluster import Cluster
from jobctl.login.config import commands, sbatch_lines
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.missing import report_missing
from jobctl.login.jobspec import programs

_USES_A_TRAINER = re.compile(r"\b(transformers|trl|llamafactory|swift|axolotl|sentence_transformers|\w+Trainer)\b")
_MAY_HOLD_ANY_TEXT = ("job-name", "output", "error", "comment", "export", "mail-user", "extra")
_FRAMEWORKS = ("trl", "llamafactory-cli", "swift", "axolotl")


def check(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster, *, is_live: bool) -> None:
    """`is_live`: the project is as the snapshot has it, which it need not be on a resume."""
    _check_deepspeed(loaded, spec, is_live=is_live)
    if spec.batch:
        _check_sbatch_options(loaded, cluster)
    if loaded.experiment.command:
        _check_counts(loaded, spec)
    if loaded.experiment.command and is_live:
        _check_command(loaded)


def _check_command(loaded: LoadedExperiment) -> None:
    command = loaded.experiment.command
    name = commands.executable_of(command)
    is_known_here = not programs.sets_up_environment(loaded) and not placeholders.marked_names(name)
    if is_known_here and programs.find_executable(loaded) is None:
        loaded.findings.add(("command",), f"the command {name} was not found", _remedy_for_missing(name))
        return
    entry = commands.entry_file(loaded.experiment)
    if entry is None or placeholders.marked_names(entry) or os.path.exists(entry):
        return
    is_run_directly = "-c" not in command and not any(word.startswith("--") for word in command[: command.index(entry)])
    may_be_elsewhere = loaded.profile.container or loaded.inputs.is_to_come(os.path.abspath(entry))
    if (is_run_directly or launchers.find(command)) and not may_be_elsewhere:
        report_missing(("command",), os.path.abspath(entry), loaded.findings)


def _remedy_for_missing(name: str) -> str:
    if os.path.isfile(name):
        interpreter = "python" if name.endswith(".py") else "bash"
        return f"write: {interpreter} {name}"
    closest = closest_name(name, _commands_on_path())
    if closest:
        return f"did you mean {closest}? If not, activate the environment that has it"
    return "activate the environment that has it, or name that as venv or conda in the profile"


def _commands_on_path() -> Iterator[str]:
    for folder in os.get_exec_path():
        with passing_over(OSError):
            yield from os.listdir(folder)


def _check_counts(loaded: LoadedExperiment, spec: JobSpec) -> None:
    """A launcher's own counts, against the resources. Ranks that wait for a node that never comes use hours."""
    command = loaded.experiment.command
    found = launchers.find(command)
    if found is None or loaded.experiment.launcher != "own":
        return
    shape = spec.train
    given = launchers.given_options(command, found)
    if "standalone" in given:
        given["nnodes"] = "1"
    counts = dict.fromkeys(("nnodes", "num_machines", "num_nodes"), shape.tasks)
    counts |= dict.fromkeys(("nproc_per_node", "num_gpus"), shape.ranks // shape.tasks)
    counts["num_processes"] = shape.ranks
    for name, count in counts.items():
        value = given.get(name, "")
        if value.isdecimal() and int(value) != count:
            cause = f"the command gives {found.name} {name} {value}, but the resources make that {count}"
            loaded.findings.add(("command",), cause, "ask for the same with --nodes and --gpus, or leave it to jobctl")


def _check_deepspeed(loaded: LoadedExperiment, spec: JobSpec, *, is_live: bool) -> None:
    """A config that reaches no trainer would leave the run without ZeRO, though its record names it."""
    experiment = loaded.experiment
    findings = loaded.findings
    assert spec.program is not None
    words = [*spec.program.command, *spec.program.args, *experiment.env.values()]
    is_passed = any(placeholders.mark("run.deepspeed") in word for word in words)
    if is_passed and spec.deepspeed is None and not findings.has_problem("deepspeed"):
        findings.add(
            ("args",), "${run.deepspeed} names the DeepSpeed config, and there is none", "add deepspeed: zero2"
        )
    if spec.deepspeed is None or spec.accelerate or is_passed:
        return
    source = commands.source_of(experiment)
    if not is_live or "JOBCTL_DEEPSPEED_CONFIG" in source:
        return
    remedy = "pass its file to the program as ${run.deepspeed}, or remove deepspeed"
    if _names_own_config(words):
        findings.add(("deepspeed",), "the program's arguments name another DeepSpeed config", "remove one of the two")
    elif experiment.attach is False:
        findings.add(("deepspeed",), "with attach: false, nothing would hand the DeepSpeed config on", remedy)
    elif source and not _may_use_a_trainer(experiment.command, source):
        findings.add(("deepspeed",), "the program uses no Trainer that the DeepSpeed config could reach", remedy)


def _names_own_config(words: list[str]) -> bool:
    for word, following in zip(words, [*words[1:], "-"], strict=True):
        if word.startswith("--deepspeed=") or (word == "--deepspeed" and not following.startswith("-")):
            return True
    return False


def _may_use_a_trainer(command: list[str], source: str) -> bool:
    found = launchers.find(command)
    is_shell_script = source.startswith("#!") and "python" not in source.partition("\n")[0]
    return bool(is_shell_script or _USES_A_TRAINER.search(source) or (found and found.name in _FRAMEWORKS))


def check_request(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster) -> None:
    """A batch script may ask for anything, so SLURM itself is asked whether it would take the job."""
    try:
        cluster.forecast(spec.train.sbatch)
    except SchedulerError as error:
        refusal = Refused(str(error))
        if not refusal.temporary and not isinstance(error, CommandMissing):
            words = " ".join(str(error).replace("sbatch: error: ", "").split())
            remedy = "compare its #SBATCH lines with `sinfo -o '%P %G %c %m %l'`"
            loaded.findings.add(("script",), f"sbatch would refuse this script: {words}", remedy)


def _check_sbatch_options(loaded: LoadedExperiment, cluster: Cluster) -> None:
    """A site's plugins add options, so sbatch has the last word on a name that is not SLURM's own."""
    for name, value in loaded.experiment.resources.sbatch.items():
        if name not in _MAY_HOLD_ANY_TEXT and "$" in str(value):
            cause = f"--{name} is {value}, and sbatch expands no variable in an #SBATCH line"
            loaded.findings.add(("resources", "sbatch", name), cause, "write the value itself")
        if name in sbatch_lines.KNOWN:
            continue
        closest = closest_name(name, sbatch_lines.KNOWN)
        is_recognised = _is_recognised(name, value, cluster)
        if is_recognised is False or (is_recognised is None and closest):
            remedy = f"did you mean --{closest}?" if closest else "see `man sbatch`"
            loaded.findings.add(("resources", "sbatch", name), f"sbatch has no option --{name}", remedy)


def _is_recognised(name: str, value: str | bool, cluster: Cluster) -> bool | None:
    """None if sbatch has refused the job for another reason, or is not there."""
    try:
        cluster.forecast({name: value})
    except SchedulerError as error:
        if "unrecognized option" in str(error):
            return False
        return True if "allocation failure" in str(error) else None
    return True
