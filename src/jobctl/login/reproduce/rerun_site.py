"""The cluster that a rerun goes to. A stored experiment has the old profile's defaults written into it."""

import os
from pathlib import Path
from typing import Any

import yaml

from jobctl.core.store.files import Json
from jobctl.login.config.load import load_profile
from jobctl.login.config.profile_schema import Profile
from jobctl.login.report.comparison import flatten
from jobctl.login.reproduce.rerun_original import Draft, Original

_LOCAL_NAMES = ("partition", "account", "qos", "constraint", "exclude")
_PART_OF_THE_EXPERIMENT = ("nodes", "gpus_per_node", "time")


def choose(original: Original, cluster: str | None) -> tuple[str | None, Profile]:
    """The profile to use in place of the recorded one, if any, and what the chosen one says."""
    if original.is_archive or original.is_colleagues:
        cluster = cluster or os.environ.get("JOBCTL_CLUSTER") or None
    if cluster or original.is_archive:
        profile = load_profile(cluster, Path.cwd())
    else:
        profile = load_profile(str(original.profile_path), Path.cwd())
    if original.is_colleagues and not cluster:
        profile = profile.updated(home=_if_writable(profile.home), scratch=_if_writable(profile.scratch))
    return cluster, profile


def forget_old_site(draft: Draft, cluster: str | None, profile: Profile) -> None:
    """Unsets what the old profile gave, and on another cluster also the names that only the old one knows."""
    original = draft.original
    if not (cluster or original.is_archive):
        return
    settings = flatten(original.experiment)
    moves = original.is_archive or _is_another_cluster(settings.get("cluster"), cluster)
    old_defaults = _default_resources(original)

    def belongs_to_old_site(name: str, value: Any) -> bool:
        if moves and name == "gpu_type" and profile.gpu_types:
            return value not in profile.gpu_types
        if moves and name in _LOCAL_NAMES:
            return True
        return name not in _PART_OF_THE_EXPERIMENT and any(layer.get(name) == value for layer in old_defaults)

    for key, value in settings.items():
        if key.startswith(("resources.", "evaluation.resources.")):
            name = key.removeprefix("evaluation.").removeprefix("resources.")
            if belongs_to_old_site(name, value):
                draft.set(key, None)
        elif moves and (key == "evaluation.python" or (key, value) == ("backend", "local")):
            draft.set(key, None)


def _if_writable(folder: str | None) -> str | None:
    if folder and os.access(folder, os.W_OK):
        return folder
    return None


def _is_another_cluster(old: str | None, new: str | None) -> bool:
    if not old or not new:
        return False
    return Path(old).stem != Path(new).stem


def _default_resources(original: Original) -> list[Json]:
    """Each section of resources in the original's profile, by dotted keys."""
    profile = yaml.safe_load(original.profile_path.read_bytes()) or {}
    sections = [profile.get("resources"), profile.get("evaluation_resources")]
    sections += [gpu_type.get("resources") for gpu_type in profile.get("gpu_types", {}).values()]
    return [flatten(section) for section in sections if section]
