"""Commands that start their own ranks, and how each is told where the ranks meet."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Rendezvous(NamedTuple):
    """One node's place in a job. The texts may be variables' names, for a plan."""

    nodes: int
    ranks_per_node: int
    node_rank: str
    address: str
    port: str
    hostfile: str = "HOSTFILE"  # a line for each node, as DeepSpeed reads it
    has_default_accelerate_config: bool = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class Found(NamedTuple):
    name: str
    options_at: int  # where in the command the launcher's own options begin


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]


_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
    "llamafactory.cli": "llamafactory-cli",
    "swift.cli.main": "swift",
}
_ALIASES = {"accelerate-launch": "accelerate", "lmf": "llamafactory-cli", "ds": "deepspeed"}
_CHOOSE_A_BACKEND = {"config_file", "accelerate_config", "multi_gpu", "use_deepspeed", "use_fsdp", "cpu"}
# A launcher's options that take no value, which matters for finding where its options end.
_BARE_OPTIONS = {
    "standalone", "no_python", "module", "m", "run_path", "use_env", "multi_gpu", "use_deepspeed", "use_fsdp", "cpu",
    "same_network", "debug", "quiet", "q", "no_ssh", "no_local_rank", "force_multi", "bind_cores_to_rank",
}  # fmt: skip
_HAS_JOBS_VARIABLE = re.compile(r"--\w+=\$(NODE_RANK|MASTER_ADDR|MASTER_PORT)")
_TAKE_A_PROGRAM = ("torchrun", "accelerate", "deepspeed")


def find(command: Sequence[str]) -> Found | None:
    """The launcher in a command, which may stand behind such words as `uv run` or `python -m`."""
    for index, word in enumerate(command):
        if word.endswith((".py", ".sh")):  # the rest are that program's arguments
            return None
        is_module = index > 0 and command[index - 1] == "-m"
        if is_module:
            name = _MODULES.get(word)
            return Found(name, index + 1) if name else None
        name = os.path.basename(word)
        name = _ALIASES.get(name, name)
        is_a_value = index > 0 and command[index - 1] in ("-n", "--name", "--with", "--extra", "-p", "--prefix")
        if name not in LAUNCHERS or is_a_value:
            continue
        if list(command[index + 1 : index + 2]) == ["launch"]:
            return Found(name, index + 2)
        if name == "axolotl" and given_options(command, Found(name, index + 1)).get("launcher") == "python":
            return None
        return Found(name, index + 1)
    return None


def given_options(command: Sequence[str], found: Found) -> dict[str, str]:
    """The options that the command gives its launcher, by their names with underscores."""
    options = {}
    words = list(command[found.options_at :])
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            if found.name in _TAKE_A_PROGRAM:
                break
            continue
        flag, equals, value = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        has_value_next = not equals and name not in _BARE_OPTIONS and words and not words[0].startswith("-")
        if has_value_next:
            value = words.pop(0)
        options[name] = value
    return options


def on_one_node(command: Sequence[str], rendezvous: Rendezvous) -> Launch:
    """The command as one node runs it. An option that the user has given stays as it is."""
    found = find(command)
    env = {"NNODES": str(rendezvous.nodes), "NPROC_PER_NODE": str(rendezvous.ranks_per_node)}
    if found is None:  # a script, which may call any of them
        return Launch(list(command), env | _torchruns_variables(rendezvous))
    launch = LAUNCHERS[found.name](list(command), found, rendezvous)
    return Launch(launch.command, env | launch.env)


def as_shown(command: Sequence[str]) -> str:
    """One line for people: quoted as for a shell, but for the variables that only the job will know."""
    return " ".join(word if _HAS_JOBS_VARIABLE.fullmatch(word) else shlex.quote(word) for word in command)


def torchrun_options(rendezvous: Rendezvous, given: dict[str, str]) -> list[str]:
    options = {"nnodes": str(rendezvous.nodes), "nproc_per_node": str(rendezvous.ranks_per_node)}
    if not given.keys() & {"standalone", "rdzv_endpoint"}:
        options |= {"node_rank": rendezvous.node_rank, "master_addr": rendezvous.address}
        options["master_port"] = rendezvous.port
    return _as_flags(options, given)


def accelerate_options(rendezvous: Rendezvous, given: dict[str, str]) -> list[str]:
    options = {
        "num_machines": str(rendezvous.nodes),
        "num_processes": str(rendezvous.ranks),
        "machine_rank": rendezvous.node_rank,
        "main_process_ip": rendezvous.address,
        "main_process_port": rendezvous.port,
    }
    if rendezvous.nodes > 1:
        options |= {"rdzv_backend": "static", "deepspeed_multinode_launcher": "standard"}
    flags = _as_flags(options, given)
    has_backend = rendezvous.has_default_accelerate_config or given.keys() & _CHOOSE_A_BACKEND
    if rendezvous.ranks > 1 and not has_backend:
        flags.append("--multi_gpu")  # without it, accelerate starts one process on a node with one GPU
    return flags


def _as_flags(options: dict[str, str], given: dict[str, str]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items() if name not in given]


def _inserted(command: list[str], found: Found, options: list[str]) -> Launch:
    return Launch([*command[: found.options_at], *options, *command[found.options_at :]], {})


def _torchruns_variables(rendezvous: Rendezvous) -> dict[str, str]:
    """torchrun takes the default of each option from one of these."""
    return {
        "PET_NNODES": str(rendezvous.nodes),
        "PET_NPROC_PER_NODE": str(rendezvous.ranks_per_node),
        "PET_NODE_RANK": rendezvous.node_rank,
        "PET_MASTER_ADDR": rendezvous.address,
        "PET_MASTER_PORT": rendezvous.port,
    }


def _torchrun(command: list[str], found: Found, rendezvous: Rendezvous) -> Launch:
    return _inserted(command, found, torchrun_options(rendezvous, given_options(command, found)))


def _accelerate(command: list[str], found: Found, rendezvous: Rendezvous) -> Launch:
    return _inserted(command, found, accelerate_options(rendezvous, given_options(command, found)))


def _deepspeed(command: list[str], found: Found, rendezvous: Rendezvous) -> Launch:
    given = given_options(command, found)
    flags = _as_flags({"master_addr": rendezvous.address, "master_port": rendezvous.port}, given)
    if rendezvous.nodes > 1:  # else it would reach the other nodes by ssh, outside the job
        flags += _as_flags({"hostfile": rendezvous.hostfile, "node_rank": rendezvous.node_rank}, given)
        flags.append("--no_ssh")
    return _inserted(command, found, flags)


def _trl(command: list[str], found: Found, rendezvous: Rendezvous) -> Launch:
    """trl hands the options that it does not know to accelerate."""
    given = given_options(command, found)
    if rendezvous.ranks == 1:
        return Launch(command, {})
    if "nproc_per_node" in given:
        return Launch([*command, *torchrun_options(rendezvous, given)], {})
    return Launch([*command, *accelerate_options(rendezvous, given)], {})


def _axolotl(command: list[str], found: Found, rendezvous: Rendezvous) -> Launch:
    """axolotl hands what follows `--` to its launcher."""
    given = given_options(command, found)
    if given.get("launcher") == "torchrun":
        options = torchrun_options(rendezvous, given)
    else:
        options = accelerate_options(rendezvous, given)
    if "--" not in command[found.options_at :]:
        options.insert(0, "--")
    return Launch([*command, *options], {})


def _llamafactory(command: list[str], _: Found, rendezvous: Rendezvous) -> Launch:
    if rendezvous.ranks == 1:
        return Launch(command, {})
    return Launch(command, {"FORCE_TORCHRUN": "1"})


def _by_variables(command: list[str], _: Found, rendezvous: Rendezvous) -> Launch:
    return Launch(command, _torchruns_variables(rendezvous))


LAUNCHERS: dict[str, Callable[[list[str], Found, Rendezvous], Launch]] = {
    "torchrun": _torchrun,
    "accelerate": _accelerate,
    "deepspeed": _deepspeed,
    "trl": _trl,
    "llamafactory-cli": _llamafactory,
    "swift": _by_variables,
    "axolotl": _axolotl,
    "tune": _by_variables,
}
# What a launcher's process is called, after the Python that runs it.
PROCESS_NAMES = [*LAUNCHERS, *_ALIASES, *_MODULES, "deepspeed.launcher.launch"]
