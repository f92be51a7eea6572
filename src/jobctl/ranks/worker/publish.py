"""Pushes a model's folder to the hub, in a job or on the login node."""

import json
import os
import sys
from pathlib import Path

from jobctl.core.store import checkpoints, files, model_folder


def main(folder: str, target: str, record: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub  # only now, since it reads its variables as it is imported

    request = json.loads(target)
    token = None  # huggingface_hub then finds its own
    if "HF_TOKEN" not in os.environ:
        token = os.environ.get("HUB_TOKEN")
    hub = huggingface_hub.HfApi(token=token)
    try:
        repository = hub.create_repo(request["repository"], private=request["private"], exist_ok=True).repo_id
        if request["revision"]:
            hub.create_branch(repository, branch=request["revision"], exist_ok=True)
        commit = hub.upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=request["revision"],
            commit_message=request["message"],
            ignore_patterns=[model_folder.SOURCE, *(f"{start}*" for start in checkpoints.NOT_THE_MODEL)],
        )
    except Exception as error:
        print(f"{request['repository']}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    files.write_json(Path(record), {"repository": repository, "commit": commit.oid})
    return 0
