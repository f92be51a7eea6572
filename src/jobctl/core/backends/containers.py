"""Starting a rank inside a container. The supervisor stays outside, where SLURM's commands are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jobctl.core.backends.backend import backend_of
from jobctl.core.hub import Hub
from jobctl.core.store import shelf
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Container, JobSpec, Options, Shape

_CLEANING = {"--cleanenv", "-e", "--containall", "-C", "--compat"}  # drop every variable without the prefix


@dataclass(frozen=True)
class ContainerLaunch:
    """The srun options, command prefix and variables that take a command into a container."""

    srun: list[str] = field(default_factory=list)
    prefix: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def entry_for(run: Run, spec: JobSpec, shape: Shape, own_folders: list[str | None]) -> ContainerLaunch:
    container = spec.site.container
    if container is None:
        return ContainerLaunch()
    folders = [*_folders_of_run(run, spec, shape), *own_folders]
    with_gpus = spec.device != "cpu" and shape.gpus > 0
    plain = entry(container, folders, shape.env, with_gpus=with_gpus, by_srun=backend_of(spec).uses_slurm)
    if plain.prefix and _CLEANING.intersection(container["options"]):
        return replace(plain, prefix=[*_passing_variables(container["runtime"], spec.secrets), *plain.prefix])
    return plain


def _folders_of_run(run: Run, spec: JobSpec, shape: Shape) -> list[str | None]:
    hub = Hub(os.environ | shape.env)
    folders: list[str | None] = [str(run.home), str(run.storage), str(hub.home), str(hub.downloads), str(hub.datasets)]
    folders += [spec.workdir, spec.code.root, spec.model.get("name"), spec.model.get("tokenizer_path")]
    folders += [os.path.dirname(file.path) for file in spec.data_files() if not file.snapshot]
    if not spec.program:
        folders.append(shelf.to_mount(run))
    return folders


def _passing_variables(runtime: str, secrets: list[str]) -> list[str]:
    """A shell before the runtime, since only the task knows its rank and its GPUs."""
    wanted = "|".join(["JOBCTL_*", "MASTER_*", "SLURM*", "CUDA_VISIBLE_DEVICES", "GLOO_*", "HF_*", *secrets])
    passed = f"{runtime.upper()}ENV_$name"
    script = (
        f'for name in $(compgen -e); do case $name in {wanted}) export "{passed}=${{!name}}";; esac; done; exec "$@"'
    )
    return ["bash", "-c", script, "bash"]


def entry(
    container: Container, folders: list[str | None], env: Mapping[str, str], *, with_gpus: bool, by_srun: bool
) -> ContainerLaunch:
    """`folders` appear inside under their own names. `env` beats the image's variables, which beat the host's."""
    mounts = _mounts(container, folders)
    env = {"PYTHONNOUSERSITE": "1", **env}  # ~/.local is visible inside, and would shadow the image's packages
    if container["runtime"] != "pyxis":
        return _entry_by_exec(container, mounts, env, with_gpus)
    if not by_srun:
        return ContainerLaunch()
    options: Options = {"image": container["image"], "mounts": ",".join(mounts), "env": ",".join(env)}
    flags = [f"--container-{name}={value}" for name, value in options.items() if value]
    return ContainerLaunch(srun=[*flags, *container["options"]], env=env)


def _entry_by_exec(container: Container, mounts: list[str], env: Mapping[str, str], with_gpus: bool) -> ContainerLaunch:
    """For Apptainer and Singularity."""
    runtime = container["runtime"]
    prefix = [runtime, "exec", "--no-eval"]  # without it, a $(…) in an argument or a variable would be run
    if with_gpus:
        prefix.append("--nv")
    prefix += [f"--bind={mount}" for mount in mounts]
    prefix += [*container["options"], container["image"]]
    return ContainerLaunch(prefix=prefix, env={f"{runtime.upper()}ENV_{name}": value for name, value in env.items()})


def _mounts(container: Container, folders: list[str | None]) -> list[str]:
    """Each as OUTSIDE:INSIDE."""
    mounts = [f"{folder}:{folder}" for folder in _outermost(folders)]
    for written in container["mounts"]:
        mount = os.path.expandvars(written)
        if ":" not in mount:
            mount = f"{mount}:{mount}"
        mounts.append(mount)
    return mounts


def _outermost(folders: list[str | None]) -> list[str]:
    mountable = {folder for folder in folders if folder and _can_mount(folder)}
    outermost = []
    for folder in sorted(mountable):
        if not any(folder.startswith(f"{other}/") for other in mountable):
            outermost.append(folder)
    return outermost


def _can_mount(folder: str) -> bool:
    # Both runtimes split their lists at , and :, so a name with either is left to the user's own mounts.
    if folder == "/" or "," in folder or ":" in folder:
        return False
    return os.path.isabs(folder) and os.path.exists(folder)
