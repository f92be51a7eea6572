"""Downloads what a job will take from the hub. It runs on the login node, under the job's Python."""

import json
import os
import sys
from pathlib import Path

from jobctl.core.store import checkpoints, files, prefetched
from jobctl.core.store.prefetched import Pin, Wanted

_WEIGHTS = ["*.safetensors", "*.bin"]
_OTHER_FORMATS = ["*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.tflite", "*.gguf", "*.pth", "*.mlpackage/*"]


def main(home: str, request: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    asked = json.loads(request)
    for wanted in (Wanted(**each) for each in asked["wanted"]):
        try:
            pin = _dataset(Path(home), wanted) if wanted.kind == "dataset" else download_model(wanted)
        except Exception as error:
            print(f"{wanted.name}: {type(error).__name__}: {error}", file=sys.stderr)
            return 1
        prefetched.write(Path(home), wanted, pin)
    if settings := asked["lm_eval"]:
        from lm_eval.tasks import TaskManager, get_task_dict

        get_task_dict(settings["tasks"], TaskManager(include_path=settings.get("include_path")))
    return 0


def download_model(wanted: Wanted) -> Pin:
    import huggingface_hub

    names = huggingface_hub.list_repo_files(wanted.name, revision=wanted.revision)
    twice = ["*.bin"] if any(name.endswith(".safetensors") for name in names) else []
    skipped = [*_OTHER_FORMATS, "original/*", "consolidated*", *(_WEIGHTS if wanted.kind == "tokenizer" else twice)]
    folder = Path(huggingface_hub.snapshot_download(wanted.name, revision=wanted.revision, ignore_patterns=skipped))
    if adapter := files.read_json(folder / "adapter_config.json"):
        download_model(Wanted("model", adapter["base_model_name_or_path"], adapter.get("revision")))
    return Pin(wanted.kind, wanted.name, folder.name, str(folder))


def _dataset(home: Path, wanted: Wanted) -> Pin:
    """Saved apart from the `datasets` cache, which is locked on reading and cannot be asked for a commit offline."""
    import datasets
    import huggingface_hub

    commit = huggingface_hub.dataset_info(wanted.name, revision=wanted.revision).sha
    folder = prefetched.dataset_dir(home, Wanted(**vars(wanted) | {"revision": commit}))
    if not folder.exists():
        draft = files.aside(folder)
        try:
            rows = datasets.load_dataset(
                wanted.name, wanted.config, split=wanted.split, revision=commit, cache_dir=str(draft / "cache")
            )
            rows.save_to_disk(str(draft / "rows"))
            (draft / "rows").rename(folder)
        finally:
            checkpoints.discard(draft)
    return Pin(wanted.kind, wanted.name, commit, str(folder))
