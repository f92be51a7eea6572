"""The cluster that a rerun goes to. A stored experiment has the old profile's defaults written into it."""

import os
from pathlib import Path
from typing import Any

import yaml

from jobctl.core.store.run import current_user
from jobctl.login.config.load import load_profile
from jobctl.login.config.profile_schema import Profile
from jobctl.login.reproduce.differences import flat
from jobctl.login.reproduce.rerun_original import Draft, Original

_LOCAL_NAMES = ("partition", "account", "qos", "constraint", "exclude")
_PART_OF_THE_EXPERIMENT = ("nodes", "gpus_per_node", "time")


def choose(original: Original, cluster: str | None) -> tuple[str | None, Profile]:
    """The profile to use in place of the recorded one, if any, and what the chosen one says."""
    is_colleagues = original.run.identity.user != current_user()
    if original.is_archive or is_colleagues:
        cluster = cluster or os.environ.get("JOBCTL_CLUSTER") or None
    recorded = None if original.is_archive else str(original.run.launch_dir(original.facts.launch) / "profile.yaml")
    profile = load_profile(cluster or recorded, Path.cwd())
    if is_colleagues and not cluster:
        profile.home, profile.scratch = (
            folder if folder and os.access(folder, os.W_OK) else None for folder in (profile.home, profile.scratch)
        )
    return cluster, profile


def adapt(draft: Draft, cluster: str | None, profile: Profile) -> None:
    """Forgets what the old profile gave, and on another cluster also the names that only the old one knows."""
    original = draft.original
    if not (cluster or original.is_archive):
        return
    settings = flat(original.experiment)
    moves = original.is_archive or Path(cluster or "").stem != Path(settings.get("cluster") or cluster or "").stem
    old = yaml.safe_load((original.run.launch_dir(original.facts.launch) / "profile.yaml").read_bytes()) or {}
    defaults = [old.get("resources"), old.get("evaluation_resources")]
    defaults += [each.get("resources") for each in old.get("gpu_types", {}).values()]
    layers = [flat(each) for each in defaults if each]

    def is_the_old_sites(name: str, value: Any) -> bool:
        if name == "gpu_type" and moves and profile.gpu_types:
            return value not in profile.gpu_types
        given = name not in _PART_OF_THE_EXPERIMENT and any(layer.get(name) == value for layer in layers)
        return given or (moves and name in _LOCAL_NAMES)

    for key, value in settings.items():
        name = key.removeprefix("evaluation.").removeprefix("resources.")
        if "resources." in key and key.startswith(("resources.", "evaluation.resources.")):
            if is_the_old_sites(name, value):
                draft.set(key, None)
        elif moves and (key == "evaluation.python" or (key, value) == ("backend", "local")):
            draft.set(key, None)
