"""A model's small files, such as its config, and its commit. huggingface_hub loads only to ask the hub."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jobctl.core.debug_log import passing_over
from jobctl.core.locations import is_local

_FRESH_S = 86400
_FROM_A_PROXY = (407, 502, 503, 504)  # which could not, or would not, reach the hub
_TRUE = ("1", "on", "yes", "true")
_CLIENT = "import sys; sys.path.insert(0, sys.argv[1]); from jobctl.core.hub_client import main; main()"


class Unanswered(Exception):
    """The hub could not be asked, so nothing is known."""


class Denied(Exception):
    """The hub does not give this out. `code` is RepoNotFound, RevisionNotFound or GatedRepo."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        self.code = code


class Hub:
    """The hub and its downloads, as a job with these variables sees them."""

    def __init__(self, env: Mapping[str, str], cache_dir: Path | None = None) -> None:
        self.endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        cache = env.get("XDG_CACHE_HOME") or "~/.cache"
        self.home = _folder(env.get("HF_HOME") or f"{cache}/huggingface")
        self.downloads = _folder(env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or self.home / "hub")
        self.datasets = _folder(env.get("HF_DATASETS_CACHE") or self.home / "datasets")
        self._env = env
        self._client: subprocess.Popen[str] | None = None
        self._cache_dir = cache_dir
        self._held: dict[tuple[str, str, str | None], str] = {}
        self._commits: dict[tuple[str, str, str | None], str | None] = {}
        self.whole: set[str] = set()  # the snapshots that are known to lack nothing
        self._silence: str | None = None  # why the hub is not asked any more
        if env.get("HF_HUB_OFFLINE", "").lower() in _TRUE:
            self._silence = "HF_HUB_OFFLINE is set"

    @property
    def credentials(self) -> dict[str, str]:
        if "HF_TOKEN" not in self._env:
            return {}
        return {"HF_TOKEN": self._env["HF_TOKEN"]}

    def hold(self, name: str, revision: str | None, commit: str, kind: str) -> None:
        """From here on the revision stands for this commit, as it will in the job."""
        self._held[kind, name, revision] = commit

    def read(self, model: str, revision: str | None, name: str) -> bytes | None:
        """A model's file from its folder, from the downloads, or from the hub. None if it has no such file."""
        if is_local(model):
            return _read_local(model, name)
        revision = self._held.get(("model", model, revision), revision)
        snapshot = self.snapshot(model, revision)
        if snapshot:
            if os.path.isfile(snapshot / name):
                return (snapshot / name).read_bytes()
            mark_of_absence = snapshot.parent.parent / ".no_exist" / snapshot.name / name
            if str(snapshot) in self.whole or os.path.exists(mark_of_absence):
                return None
        return self._download_cached(f"{model}/resolve/{_in_address(revision)}/{name}")

    def snapshot(self, model: str, revision: str | None) -> Path | None:
        """The model's folder among the downloads, which is named by the commit."""
        repository = self.downloads / f"models--{model.replace('/', '--')}"
        commit = self._held.get(("model", model, revision))
        if commit is None:
            commit = self._last_known_commit(repository, model, revision)
        folder = repository / "snapshots" / commit
        if not os.path.isdir(folder):
            return None
        return folder

    def _last_known_commit(self, repository: Path, model: str, revision: str | None) -> str:
        """The revision itself, if nothing says that it stands for another."""
        name = revision or "main"
        with passing_over(OSError):
            return (repository / "refs" / name).read_text().strip()
        # A download by commit leaves no ref, so what the hub last said stands in.
        last_answer = self._last_answer(model, revision)
        if last_answer:
            with passing_over(OSError):
                return last_answer.read_text().strip()
        return name

    def dataset_card(self, name: str, revision: str | None) -> bytes | None:
        return self._download_cached(f"datasets/{name}/resolve/{_in_address(revision)}/README.md")

    def commit_of(self, name: str, revision: str | None, kind: str = "model") -> str | None:
        """What the revision stands for now. None if the hub does not say."""
        if (kind, name, revision) not in self._commits:
            self._commits[kind, name, revision] = self._ask_for_commit(name, revision, kind)
        return self._commits[kind, name, revision]

    def _ask_for_commit(self, name: str, revision: str | None, kind: str) -> str | None:
        address = f"api/{kind}s/{name}/revision/{_in_address(revision)}"
        with passing_over(Denied, Unanswered, ValueError, KeyError):
            commit = str(json.loads(self._download(address) or b"")["sha"])
            if kind == "model":
                _write_cache(self._last_answer(name, revision), commit.encode())
            return commit
        return None

    def _last_answer(self, model: str, revision: str | None) -> Path | None:
        return self._cache_path(f"{model}@{revision or 'main'}")

    def _cache_path(self, address: str) -> Path | None:
        if self._cache_dir is None:
            return None
        file_name = f"{self.endpoint}/{address}".replace("/", "|")
        return self._cache_dir / "hub" / file_name[-200:]

    def has_dataset(self, name: str) -> bool:
        """In the cache of `datasets`, which writes Owner/MyRows as Owner___my_rows."""
        if not os.path.isdir(self.datasets):
            return False
        return any(_letters(folder) == _letters(name) for folder in os.listdir(self.datasets))

    def greet(self) -> None:
        """Raises Unanswered unless it answers at all. A mirror may serve models and refuse this question."""
        status = self._ask("api/whoami-v2").get("status")
        if status in _FROM_A_PROXY:
            raise Unanswered(f"{self.endpoint} answers {status}")

    def _download_cached(self, address: str) -> bytes | None:
        cached = self._cache_path(address)
        with passing_over(OSError):
            if cached and (self._silence or time.time() - cached.stat().st_mtime < _FRESH_S):
                return cached.read_bytes() or None
        content = self._download(address)
        _write_cache(cached, content or b"")
        return content

    def _download(self, address: str) -> bytes | None:
        answer = self._ask(address)
        if "denied" in answer:
            raise Denied(answer["denied"])
        # A mirror gives no error code. Only for the file that every model has does that leave a doubt.
        is_missing_on_a_mirror = answer.get("status") == 404 and not address.endswith("/config.json")
        if "is_missing" in answer or is_missing_on_a_mirror:
            return None
        if "status" in answer:
            raise Unanswered(f"{self.endpoint} answers {answer['status']}")
        return base64.b64decode(answer["content"])

    def _ask(self, address: str) -> dict[str, Any]:
        if self._silence:
            raise Unanswered(self._silence)
        if self._client is None:
            self._client = self._start_client()
        client = self._client
        assert client.stdin is not None and client.stdout is not None
        with passing_over(OSError):
            print(address, file=client.stdin, flush=True)
        answer: dict[str, Any] = json.loads(client.stdout.readline() or '{"silence": "huggingface_hub does not load"}')
        if "silence" in answer:
            self._silence = f"{self.endpoint} does not answer ({answer['silence']})"
            raise Unanswered(self._silence)
        return answer

    def _start_client(self) -> subprocess.Popen[str]:
        argv = [sys.executable, "-c", _CLIENT, str(Path(__file__).parents[2])]
        env = {"HF_HUB_DISABLE_TELEMETRY": "1", **self._env}
        pipe = subprocess.PIPE
        # From /, since -c would import a module of the project that has a library's name.
        client = subprocess.Popen(argv, env=env, cwd="/", stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _end, client)
        return client


def _end(client: subprocess.Popen[str]) -> None:
    client.kill()
    with passing_over(OSError):
        client.communicate()


def _read_local(model: str, name: str) -> bytes | None:
    path = Path(model, name)
    if name == "config.json" and os.path.isfile(model):  # the model is named by its config alone
        path = Path(model)
    if not os.path.isfile(path):
        return None
    return path.read_bytes()


def _in_address(revision: str | None) -> str:
    return (revision or "main").replace("/", "%2F")


def _folder(path: str | Path) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _write_cache(path: Path | None, content: bytes) -> None:
    if path is None:
        return
    with passing_over(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(4).hex()}")
        draft.write_bytes(content)
        draft.replace(path)
