"""Downloads what a job will take from the hub. It runs on the login node, under the job's Python.

The libraries are imported inside the functions, since they are slow to import and read their variables only then.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

from jobctl.core.store import checkpoints, files, prefetched
from jobctl.core.store.prefetched import Download, Pin

_WEIGHTS = ["*.safetensors", "*.bin"]
_OTHER_FORMATS = ["*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.tflite", "*.gguf", "*.pth", "*.mlpackage/*"]


def main(home: str, request: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    asked = json.loads(request)
    for fields in asked["wanted"]:
        wanted = Download(**fields)
        try:
            if wanted.kind == "dataset":
                pin = _download_dataset(Path(home), wanted)
            else:
                pin = download_model(wanted)
        except Exception as error:
            print(f"{wanted.name}: {type(error).__name__}: {error}", file=sys.stderr)
            return 1
        prefetched.write(Path(home), wanted, pin)
    if asked["lm_eval"]:
        _download_benchmarks(asked["lm_eval"])
    return 0


def _download_benchmarks(settings: files.Json) -> None:
    from lm_eval.tasks import TaskManager, get_task_dict

    get_task_dict(settings["tasks"], TaskManager(include_path=settings.get("include_path")))


def download_model(wanted: Download) -> Pin:
    import huggingface_hub

    names = huggingface_hub.list_repo_files(wanted.name, revision=wanted.revision)
    skipped = [*_OTHER_FORMATS, "original/*", "consolidated*"]
    if wanted.kind == "tokenizer":
        skipped += _WEIGHTS
    elif any(name.endswith(".safetensors") for name in names):
        skipped.append("*.bin")  # the same weights again
    folder = Path(huggingface_hub.snapshot_download(wanted.name, revision=wanted.revision, ignore_patterns=skipped))
    adapter = files.read_json(folder / "adapter_config.json")
    if adapter:
        download_model(Download("model", adapter["base_model_name_or_path"], adapter.get("revision")))
    return Pin(wanted.kind, wanted.name, folder.name, str(folder))


def _download_dataset(home: Path, wanted: Download) -> Pin:
    """Saves it outside the `datasets` cache, which is locked on reading and cannot be asked for a commit offline."""
    import datasets
    import huggingface_hub

    commit = huggingface_hub.dataset_info(wanted.name, revision=wanted.revision).sha
    folder = prefetched.dataset_dir(home, dataclasses.replace(wanted, revision=commit))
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
