"""Pushes a model's folder to the hub, in a job or on the login node."""

import json
import os
import sys
from pathlib import Path

from jobctl.core.store import checkpoints, files, model_folder


def main(folder: str, target: str, record: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    wish = json.loads(target)
    hub = huggingface_hub.HfApi(token=None if "HF_TOKEN" in os.environ else os.environ.get("HUB_TOKEN"))
    try:
        repository = hub.create_repo(wish["repository"], private=wish["private"], exist_ok=True).repo_id
        if wish["revision"]:
            hub.create_branch(repository, branch=wish["revision"], exist_ok=True)
        commit = hub.upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=wish["revision"],
            commit_message=wish["message"],
            ignore_patterns=[model_folder.SOURCE, *(f"{start}*" for start in checkpoints.NOT_THE_MODEL)],
        )
    except Exception as error:
        print(f"{wish['repository']}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    files.write_json(Path(record), {"repository": repository, "commit": commit.oid})
    return 0
