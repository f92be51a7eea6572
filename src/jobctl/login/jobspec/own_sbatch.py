"""The request of a user's own batch script. SLURM gets what plain sbatch would send, and no default of the profile."""

import math
import os
import re
import signal

from jobctl.core.store.spec import BatchScript, Options, Shape
from jobctl.login.config import commands
from jobctl.login.config.batch_scripts import TASK_VARIABLE
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Resources
from jobctl.login.jobspec import script_text, site

# jobctl has a name, a log and a folder of its own for the job, and gives the script these in another way.
_CARRIED_OUT = ("job-name", "output", "error", "open-mode", "chdir")
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")
_OPTION_OF_KEY = {"time_min": "time-min", "memory": "mem", "cpus_per_gpu": "cpus-per-gpu"}
_KEYS = ("partition", "account", "qos", "constraint", "exclude", "time", *_OPTION_OF_KEY)
_RIVALS = {"mem": ("mem-per-cpu", "mem-per-gpu"), "cpus-per-gpu": ("cpus-per-task",)}
_DEFAULT_SIGNAL_LEAD_S = 60
_GPUS_IN_GRES = re.compile(r"(?:^|,)(?:gres[/:])?gpu(?::([\w.-]*[A-Za-z][\w.-]*))?(?::(\d+))?(?=,|$)")
_RESETS_PYTHONPATH = re.compile(r"^[^#\n]*(\bPYTHONPATH=(?![^\n]*\$\{?PYTHONPATH)|unset\s+PYTHONPATH)", re.M)


def sized(loaded: LoadedExperiment) -> Resources:
    """With `nodes` and `gpus_per_node` as the script has them, or with its options changed to what was asked."""
    asked = loaded.experiment.resources
    options = dict(asked.sbatch)
    if asked.nodes and asked.nodes != _nodes_in(options):
        options["nodes"] = str(asked.nodes)
    nodes = _nodes_in(options)
    scripts_type, scripts_count = _gpus_in(options, nodes)
    count = asked.gpus_per_node
    if asked.gpus is not None:
        count, left_over = divmod(asked.gpus, nodes)
        if left_over:
            cause = f"resources.gpus is {asked.gpus}, which the script's {nodes} nodes cannot share equally"
            loaded.findings.add(("resources", "gpus"), cause, "change it, or resources.nodes")
    if count is None:
        count = scripts_count
    gpu_type = asked.gpu_type or scripts_type
    if (gpu_type, count) != (scripts_type, scripts_count):
        options = _with_gpus(options, gpu_type, count)
    return asked.updated(nodes=nodes, gpus_per_node=count, gpus=None, gpu_type=gpu_type, sbatch=options)


def _number_in(options: Options, name: str) -> int | None:
    """The first, as of `2-4`."""
    number = re.match(r"\d+", str(options.get(name, "")))
    return int(number[0]) if number else None


def _nodes_in(options: Options) -> int:
    tasks = _number_in(options, "ntasks") or 1
    by_tasks = math.ceil(tasks / (_number_in(options, "ntasks-per-node") or tasks))
    return _number_in(options, "nodes") or by_tasks


def _gpus_in(options: Options, nodes: int) -> tuple[str | None, int]:
    """The type of GPU, and how many a node has."""
    in_gres = _GPUS_IN_GRES.search(str(options.get("gres", "")))
    if in_gres:
        return in_gres[1], int(in_gres[2] or 1)
    tasks = _number_in(options, "ntasks") or nodes * (_number_in(options, "ntasks-per-node") or 1)
    for name, in_job in (("gpus-per-node", nodes), ("gpus", 1), ("gpus-per-task", tasks)):
        gpu_type, _, count = str(options.get(name, "")).rpartition(":")
        if count.isdecimal():
            return gpu_type or None, math.ceil(int(count) * in_job / nodes)
    return None, 0


def _with_gpus(options: Options, gpu_type: str | None, per_node: int) -> Options:
    changed = {name: value for name, value in options.items() if name not in (*_GPU_OPTIONS, "gres")}
    gres = [_GPUS_IN_GRES.sub("", str(options.get("gres", ""))).strip(",")]
    if per_node:
        gres.insert(0, f"gpu:{gpu_type}:{per_node}" if gpu_type else f"gpu:{per_node}")
    if any(gres):
        changed["gres"] = ",".join(filter(None, gres))
    return changed


def shape(loaded: LoadedExperiment) -> Shape:
    asked = loaded.experiment.resources
    options: Options = {name: value for name, value in asked.sbatch.items() if value and name not in _CARRIED_OUT}
    if _own_signal(loaded):  # it would reach the supervisor, which sends it to the script on time
        del options["signal"]
    for key in _KEYS:
        if getattr(asked, key):
            name = _OPTION_OF_KEY.get(key, key)
            options = {other: value for other, value in options.items() if other not in _RIVALS.get(name, ())}
            options[name] = str(getattr(asked, key))
    if not loaded.profile.requeue:
        options.pop("requeue", None)
        options["no-requeue"] = True
    options["open-mode"] = "append"
    price = loaded.profile.gpu_type(asked.gpu_type).price or loaded.profile.price
    return Shape(
        nodes=asked.nodes or 1,
        gpus_per_node=asked.gpus_per_node or 0,
        gpu_type=asked.gpu_type,
        sbatch=options,
        srun={},
        env=site.variables(loaded, asked.gpu_type),
        launchers=1,
        price=price.for_spec() if price else None,
    )


def spec(loaded: LoadedExperiment) -> BatchScript:
    options = loaded.experiment.resources.sbatch
    is_array_task = TASK_VARIABLE in loaded.experiment.env
    default_output = "slurm-%A_%a.out" if is_array_task else "slurm-%j.out"
    signal_number, signal_lead_s = _own_signal(loaded) or (None, 0)
    script = commands.source_of(loaded.experiment)
    return BatchScript(
        job_name=str(options.get("job-name", loaded.experiment.name)),
        output=str(options.get("output") or default_output),
        error=str(options["error"]) if options.get("error") else None,
        appends=options.get("open-mode") == "append",
        folder=os.path.abspath(str(options["chdir"])) if options.get("chdir") else None,
        signal_number=signal_number,
        signal_lead_s=signal_lead_s,
        needs_task_prolog=_loses_the_hook(loaded),
        kills_by_name=script_text.may_kill_own_step(script),
        tools_allowed_to_fail=script_text.tools_allowed_to_fail(script),
    )


def _own_signal(loaded: LoadedExperiment) -> tuple[int, int] | None:
    """The number of the signal that --signal asks for the script's shell, and its seconds before the limit."""
    written = str(loaded.experiment.resources.sbatch.get("signal", ""))
    parts = re.fullmatch(r"R?BR?:(?:SIG)?(\w+)(?:@(\d+))?", written, re.I)
    if parts is None:
        return None
    name = parts[1].upper()
    number = int(name) if name.isdecimal() else getattr(signal, f"SIG{name}", None)
    if number is None:  # which sbatch will refuse
        return None
    return int(number), int(parts[2] or _DEFAULT_SIGNAL_LEAD_S)


def _loses_the_hook(loaded: LoadedExperiment) -> bool:
    """Whether its srun starts tasks with another PYTHONPATH. A container would not see the prolog that mends that."""
    text = commands.source_of(loaded.experiment)
    if "--container" in text or loaded.experiment.attach is False:
        return False
    exported = str(loaded.experiment.resources.sbatch.get("export", os.environ.get("SBATCH_EXPORT", "ALL")))
    return "ALL" not in exported.upper().split(",") or "--export" in text or bool(_RESETS_PYTHONPATH.search(text))
