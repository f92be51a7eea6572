"""The profile's environment: the lines that set it up, its Python and its variables."""

import dataclasses
import os
import shlex

from jobctl.core.store.spec import Site
from jobctl.core.units import parse_duration_s
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import GpuType, Profile

_ENVIRONMENTS = ("conda", "venv", "uv", "container")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def of(loaded: LoadedExperiment) -> Site:
    profile, findings = loaded.profile, loaded.profile_findings
    chosen = [key for key in _ENVIRONMENTS if getattr(profile, key)]
    if len(chosen) > 1:
        findings.add((chosen[1],), f"{' and '.join(chosen)} are both set", "keep the one that holds the libraries")
    if profile.container and not profile.container.image and not findings.spoils("container"):
        findings.add(("container",), "container lacks image", "add image: /path/to/image.sif")
    return Site(
        container=dataclasses.asdict(profile.container) if profile.container else None,
        local_dir=profile.local_dir,
        host_suffix=profile.host_suffix,
        poll_interval_s=None
        if profile.poll_interval in (None, "off")
        else parse_duration_s(str(profile.poll_interval)),
        offline=profile.offline,
    )


def cluster_named(profile: Profile) -> str | None:
    """For SLURM's --clusters."""
    return profile.clusters or os.environ.get("SLURM_CLUSTERS") or None


def gpu_type_of(profile: Profile, name: str | None) -> GpuType:
    return profile.gpu_types.get(name or "") or GpuType()


def virtual_environment(profile: Profile) -> str | None:
    """uv's is used as it stands: a sync from every rank at once would corrupt it, and needs the internet."""
    if profile.uv:
        return os.path.join(profile.uv, os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv"))
    return profile.venv


def python(profile: Profile, default: str) -> str:
    if profile.python:
        return profile.python
    if folder := virtual_environment(profile):
        return os.path.join(folder, "bin", "python")
    return "python3" if profile.container else "python" if profile.conda else default


def setup(profile: Profile, gpu_type: str | None, *, with_own_lines: bool = True) -> list[str]:
    """Modules, then the profile's own lines, then the Python environment, which must end up first on PATH."""
    of_type, lines = gpu_type_of(profile, gpu_type), []
    if modules := [*of_type.modules, *profile.modules]:  # a type's module often selects the tree of the others
        lines += ["type module >/dev/null 2>&1 || source /etc/profile || true", f"module load {shlex.join(modules)}"]
    if with_own_lines:
        lines += [*profile.setup, *of_type.setup]
    if folder := virtual_environment(profile):
        lines.append(f"source {shlex.quote(os.path.join(folder, 'bin', 'activate'))}")
    elif profile.conda:
        conda, mamba, name = '"${CONDA_EXE:-conda}"', '"${MAMBA_EXE:-micromamba}"', shlex.quote(profile.conda)
        lines += [
            f"if command -v {conda} >/dev/null; then activate=({conda} shell.bash activate); "
            f"else activate=({mamba} shell activate --shell bash); fi",
            f'activation=$("${{activate[@]}}" {name})',
            'eval "$activation"',
        ]
    return lines


def variables(loaded: LoadedExperiment, gpu_type: str | None) -> dict[str, str]:
    profile, implied = loaded.profile, dict[str, str]()
    if loaded.experiment.backend != "local":
        if profile.interface:
            implied |= dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), profile.interface)
        if profile.offline:
            implied |= OFFLINE | {"WANDB_MODE": "offline"}
    return implied | profile.env | gpu_type_of(profile, gpu_type).env | loaded.experiment.env
