"""Starting a rank inside a container. The supervisor stays outside, where SLURM's commands are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jobctl.core.hub import Hub
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Options, Shape

_CLEANING = {"--cleanenv", "-e", "--containall", "-C", "--compat"}  # drop every variable without the prefix


@dataclass(frozen=True)
class Entry:
    """What takes a command inside."""

    srun: list[str] = field(default_factory=list)
    prefix: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def entry_for(run: Run, spec: JobSpec, shape: Shape, own_folders: list[str | None]) -> Entry:
    if spec.site.container is None:
        return Entry()
    hub = Hub(os.environ | shape.env)
    folders = [
        *(str(folder) for folder in (run.home, run.storage, hub.home, hub.downloads, hub.datasets)),
        *(spec.workdir, spec.code.root, *own_folders, spec.model.get("name"), spec.model.get("tokenizer_path")),
        *(os.path.dirname(file.path) for file in spec.data_files() if not file.snapshot),
    ]
    with_gpus = spec.device != "cpu" and shape.gpus > 0
    found = entry(spec.site.container, folders, shape.env, with_gpus=with_gpus, by_srun=spec.backend != "local")
    if found.prefix and _CLEANING.intersection(spec.site.container["options"]):
        return replace(found, prefix=[*_passing_variables(spec.site.container["runtime"], spec.secrets), *found.prefix])
    return found


def _passing_variables(runtime: str, secrets: list[str]) -> list[str]:
    """A shell before the runtime, since only the task knows its rank and its GPUs."""
    wanted = "|".join(["JOBCTL_*", "MASTER_*", "SLURM*", "CUDA_VISIBLE_DEVICES", "GLOO_*", "HF_*", *secrets])
    passed = f"{runtime.upper()}ENV_$name"
    script = (
        f'for name in $(compgen -e); do case $name in {wanted}) export "{passed}=${{!name}}";; esac; done; exec "$@"'
    )
    return ["bash", "-c", script, "bash"]


def entry(
    container: Json, folders: list[str | None], env: Mapping[str, str], *, with_gpus: bool, by_srun: bool
) -> Entry:
    """`folders` appear inside under their own names. `env` beats the image's variables, which beat the host's."""
    mounts = [f"{folder}:{folder}" for folder in _outermost(folders)]
    mounts += [each if ":" in each else f"{each}:{each}" for each in map(os.path.expandvars, container["mounts"])]
    env = {"PYTHONNOUSERSITE": "1", **env}  # ~/.local is visible inside, and would shadow the image's packages
    if container["runtime"] == "pyxis":
        options: Options = {"image": container["image"], "mounts": ",".join(mounts), "env": ",".join(env)}
        flags = [f"--container-{name}={value}" for name, value in options.items() if value]
        return Entry([*flags, *container["options"]], [], env) if by_srun else Entry()
    binds = [f"--bind={mount}" for mount in mounts]
    # Without --no-eval, a $(…) in an argument or a variable would be run.
    prefix = [container["runtime"], "exec", "--no-eval", *(["--nv"] if with_gpus else []), *binds]
    passed = {f"{container['runtime'].upper()}ENV_{name}": value for name, value in env.items()}
    return Entry([], [*prefix, *container["options"], container["image"]], passed)


def _outermost(folders: list[str | None]) -> list[str]:
    """Both runtimes split their lists at , and :, so a name with either is left to the user's own mounts."""
    usable = {each for each in folders if each and os.path.isabs(each) and os.path.exists(each)}
    usable = {each for each in usable if each != "/" and not set(each) & set(",:")}
    return sorted(each for each in usable if not any(each.startswith(f"{other}/") for other in usable))
