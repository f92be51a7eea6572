"""The user's own program, and its command line."""

import os
import re
import shutil

from jobctl.core.catalog import BATCH_LAUNCHER, SCRIPT_TASK, launchers
from jobctl.core.catalog.launchers import Rendezvous
from jobctl.core.store.spec import JobSpec, Program
from jobctl.login.config import commands
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import own_sbatch, program_arguments, site

_SWITCH = re.compile(r"""add_argument\(\s*["'](--[\w-]+)["'][^)]*action\s*=\s*["']store_(?:true|false)""")


def program(loaded: LoadedExperiment, script: str | None) -> Program:
    """`script` is its path within the code snapshot."""
    experiment = loaded.experiment
    if loaded.inputs.accelerate and experiment.launcher not in (None, "accelerate"):
        cause = f"launcher: {experiment.launcher} would ignore the accelerate config"
        loaded.findings.add(("launcher",), cause, "remove it, or name the config in your own command")
    is_function = experiment.task != SCRIPT_TASK
    command, arguments = _command_and_arguments(loaded)
    return Program(
        script=script,
        module=experiment.module,
        args=arguments,
        launcher=launcher(loaded),
        function=experiment.task if is_function else None,
        values=experiment.args if is_function else None,
        command=command,
        bin_dir=_bin_dir(loaded),
        batch=own_sbatch.spec(loaded) if loaded.is_batch_script else None,
        attach=experiment.attach is not False,
        knows_its_ranks=_knows_its_ranks(loaded),
    )


def launcher(loaded: LoadedExperiment) -> str | None:
    """None where srun starts each rank itself."""
    chosen = loaded.experiment.launcher
    if chosen is None and loaded.inputs.accelerate:
        return "accelerate"
    if chosen in ("none", "srun"):
        return None
    return chosen


def _command_and_arguments(loaded: LoadedExperiment) -> tuple[list[str], list[str]]:
    experiment = loaded.experiment
    command = experiment.command
    args = experiment.args
    if isinstance(args, dict):
        args = program_arguments.as_in(command, args)
        command = program_arguments.without_overridden(command, args, experiment.args_style)
    if command and command[0] != commands.executable_of(command):  # it begins with NAME=VALUE
        command = ["env", *command]
    switches = []
    if experiment.args_style == "hf":
        switches = _SWITCH.findall(commands.source_of(experiment))
    return command, program_arguments.words(args, experiment.args_style, switches)


def _knows_its_ranks(loaded: LoadedExperiment) -> bool:
    """A program that only jobctl's user knows may spread one process over all the GPUs of its node."""
    experiment = loaded.experiment
    if experiment.launcher == BATCH_LAUNCHER:
        return False
    return experiment.launcher != "own" or launchers.find(experiment.command) is not None


def sets_up_environment(loaded: LoadedExperiment) -> bool:
    """Whether the job's PATH is one that only the job will know."""
    profile = loaded.profile
    gpu_type = profile.gpu_type(loaded.gpu_type)
    has_own_path = "PATH" in site.variables(loaded, loaded.gpu_type)
    has_lines = profile.modules or profile.setup or gpu_type.modules or gpu_type.setup
    return bool(has_lines or profile.conda or profile.container or has_own_path)


def find_executable(loaded: LoadedExperiment) -> str | None:
    """The command's program as the job will find it, unless the profile sets up an environment."""
    folders = [os.path.dirname(site.python(loaded.profile, "")), os.environ.get("PATH", os.defpath)]
    search_path = os.pathsep.join(folder for folder in folders if folder)
    return shutil.which(commands.executable_of(loaded.experiment.command), path=search_path)


def _bin_dir(loaded: LoadedExperiment) -> str | None:
    """The folder of the command's environment, so that a `resume` from another shell finds the same."""
    if not loaded.experiment.command:
        return None
    executable = None
    if not sets_up_environment(loaded):
        executable = find_executable(loaded)
    for path in (executable, site.python(loaded.profile, "")):
        folder = os.path.dirname(path or "")
        is_environment = os.path.exists(f"{folder}/../pyvenv.cfg") or os.path.exists(f"{folder}/../conda-meta")
        if os.path.isabs(folder) and (is_environment or path != executable):
            return folder
    return None


def command_line(spec: JobSpec) -> list[str]:
    """The words that start the program on a node. What only the job knows stands as the name of its variable."""
    its = spec.program
    assert its is not None
    if its.function:
        return [its.function]
    if its.batch:
        return [str(its.script), *its.args]
    if its.command:
        line = [*its.command, *its.args]
    elif its.script:
        line = ["bash" if its.script.endswith(".sh") else "python", its.script, *its.args]
    else:
        line = ["python", "-m", str(its.module), *its.args]
    if its.launcher != "own":
        return line
    shape = spec.train
    place = Rendezvous(shape.tasks, shape.ranks // shape.tasks, "$NODE_RANK", "$MASTER_ADDR", "$MASTER_PORT")
    return launchers.on_one_node(line, place).command


def how_it_starts(spec: JobSpec) -> str:
    """jobctl's choice of launcher in a sentence, with the way to change it."""
    its = spec.program
    assert its is not None
    if its.batch:
        return "once, as a batch script with its own #SBATCH lines and srun"
    if its.launcher == "own":
        return "once on each node, where it starts its own ranks; launcher=srun runs it once for each GPU"
    if its.launcher:
        return f"once for each GPU, under {its.launcher}"
    return "once for each GPU; launcher=own runs it once on each node"
