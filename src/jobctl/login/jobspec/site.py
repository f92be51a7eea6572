"""The profile's environment: the lines that set it up, its Python and its variables."""

import os
import shlex

from jobctl.core.store.spec import Site
from jobctl.core.units import parse_duration_s
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile

_ENVIRONMENTS = ("conda", "venv", "uv", "container")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def spec(loaded: LoadedExperiment) -> Site:
    profile = loaded.profile
    findings = loaded.profile_findings
    chosen = [key for key in _ENVIRONMENTS if getattr(profile, key)]
    if len(chosen) > 1:
        findings.add((chosen[1],), f"{' and '.join(chosen)} are both set", "keep the one that holds the libraries")
    if profile.container and not profile.container.image and not findings.has_problem("container"):
        findings.add(("container",), "container lacks image", "add image: /path/to/image.sif")
    poll_interval_s = None
    if profile.poll_interval and profile.poll_interval != "off":
        poll_interval_s = parse_duration_s(profile.poll_interval)
    return Site(
        container=profile.container.for_spec() if profile.container else None,
        local_dir=profile.local_dir,
        host_suffix=profile.host_suffix,
        poll_interval_s=poll_interval_s,
        offline=profile.offline,
        co2e_g_per_kwh=profile.co2e_g_per_kwh,
    )


def cluster_named(profile: Profile) -> str | None:
    """For SLURM's --clusters."""
    return profile.clusters or os.environ.get("SLURM_CLUSTERS") or None


def virtual_environment(profile: Profile) -> str | None:
    """uv's is used as it stands: a sync from every rank at once would corrupt it, and needs the internet."""
    if profile.uv:
        return os.path.join(profile.uv, os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv"))
    return profile.venv


def python(profile: Profile, default: str) -> str:
    if profile.python:
        return profile.python
    environment = virtual_environment(profile)
    if environment:
        return os.path.join(environment, "bin", "python")
    if profile.container:
        return "python3"
    if profile.conda:
        return "python"
    return default


def setup(profile: Profile, gpu_type: str | None, *, with_own_lines: bool = True) -> list[str]:
    """Modules, then the profile's own lines, then the Python environment, which must end up first on PATH."""
    of_type = profile.gpu_type(gpu_type)
    lines = []
    modules = [*of_type.modules, *profile.modules]  # a type's module often selects the tree of the others
    if modules:
        lines += ["type module >/dev/null 2>&1 || source /etc/profile || true", f"module load {shlex.join(modules)}"]
    if with_own_lines:
        lines += [*profile.setup, *of_type.setup]
    environment = virtual_environment(profile)
    if environment:
        lines.append(f"source {shlex.quote(os.path.join(environment, 'bin', 'activate'))}")
    elif profile.conda:
        lines += _conda_activation(profile.conda)
    return lines


def _conda_activation(environment: str) -> list[str]:
    conda = '"${CONDA_EXE:-conda}"'
    mamba = '"${MAMBA_EXE:-micromamba}"'
    return [
        f"if command -v {conda} >/dev/null; then activate=({conda} shell.bash activate); "
        f"else activate=({mamba} shell activate --shell bash); fi",
        f'activation=$("${{activate[@]}}" {shlex.quote(environment)})',
        'eval "$activation"',
    ]


def variables(loaded: LoadedExperiment, gpu_type: str | None) -> dict[str, str]:
    profile = loaded.profile
    implied: dict[str, str] = {}
    if loaded.backend.uses_slurm:
        if profile.interface:
            implied |= dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), profile.interface)
        if profile.offline:
            implied |= OFFLINE | {"WANDB_MODE": "offline"}
    return implied | profile.env | profile.gpu_type(gpu_type).env | loaded.experiment.env
