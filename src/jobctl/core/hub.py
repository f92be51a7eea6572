"""A model's small files, such as its config, and its commit. huggingface_hub loads only to ask the hub."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jobctl.core.debug_log import passing_over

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
        self._silence = "HF_HUB_OFFLINE is set" if env.get("HF_HUB_OFFLINE", "").lower() in _TRUE else None

    @property
    def credentials(self) -> dict[str, str]:
        return {"HF_TOKEN": self._env["HF_TOKEN"]} if "HF_TOKEN" in self._env else {}

    def hold(self, name: str, revision: str | None, commit: str, kind: str) -> None:
        """From here on the revision stands for this commit, as it will in the job."""
        self._held[kind, name, revision] = commit

    def read(self, model: str, revision: str | None, name: str) -> bytes | None:
        """From a folder, from what transformers has downloaded, or from the hub. None if the model has no such file."""
        if os.path.isabs(model):
            path = Path(model) if name == "config.json" and os.path.isfile(model) else Path(model, name)
            return path.read_bytes() if os.path.isfile(path) else None
        revision = self._held.get(("model", model, revision), revision)
        if snapshot := self.snapshot(model, revision):
            if os.path.isfile(snapshot / name):
                return (snapshot / name).read_bytes()
            if str(snapshot) in self.whole or os.path.exists(
                snapshot.parent.parent / ".no_exist" / snapshot.name / name
            ):
                return None
        return self._remembered(f"{model}/resolve/{(revision or 'main').replace('/', '%2F')}/{name}")

    def snapshot(self, model: str, revision: str | None) -> Path | None:
        """Its folder among the downloads, which is named by the commit."""
        repository, commit = self.downloads / f"models--{model.replace('/', '--')}", revision or "main"
        # A download by commit leaves no ref, so what the hub last said stands in.
        for ref in filter(None, [repository / "refs" / commit, self._last_answer(model, revision)]):
            with passing_over(OSError):
                commit = ref.read_text().strip()
                break
        folder = repository / "snapshots" / self._held.get(("model", model, revision), commit)
        return folder if os.path.isdir(folder) else None

    def dataset_card(self, name: str, revision: str | None) -> bytes | None:
        return self._remembered(f"datasets/{name}/resolve/{(revision or 'main').replace('/', '%2F')}/README.md")

    def commit_of(self, name: str, revision: str | None, kind: str = "model") -> str | None:
        """What the revision stands for now. None if the hub does not say."""
        if (kind, name, revision) not in self._commits:
            self._commits[kind, name, revision] = self._ask_for_commit(name, revision, kind)
        return self._commits[kind, name, revision]

    def _ask_for_commit(self, name: str, revision: str | None, kind: str) -> str | None:
        address = f"api/{kind}s/{name}/revision/{(revision or 'main').replace('/', '%2F')}"
        with passing_over(Denied, Unanswered, ValueError, KeyError):
            commit = str(json.loads(self._download(address) or b"")["sha"])
            if kind == "model":
                _keep(self._last_answer(name, revision), commit.encode())
            return commit
        return None

    def _last_answer(self, model: str, revision: str | None) -> Path | None:
        return self._kept(f"{model}@{revision or 'main'}")

    def _kept(self, address: str) -> Path | None:
        return self._cache_dir and self._cache_dir / "hub" / f"{self.endpoint}/{address}".replace("/", "|")[-200:]

    def has_dataset(self, name: str) -> bool:
        """In the cache of `datasets`, which writes Owner/MyRows as Owner___my_rows."""
        cached = os.listdir(self.datasets) if os.path.isdir(self.datasets) else []
        return _letters(name.replace("/", "___")) in map(_letters, cached)

    def greet(self) -> None:
        """Raises Unanswered unless it answers at all. A mirror may serve models and refuse this question."""
        status = self._ask("api/whoami-v2").get("status")
        if status in _FROM_A_PROXY:
            raise Unanswered(f"{self.endpoint} answers {status}")

    def _remembered(self, address: str) -> bytes | None:
        kept = self._kept(address)
        with passing_over(OSError):
            if kept and (self._silence or time.time() - kept.stat().st_mtime < _FRESH_S):
                return kept.read_bytes() or None
        content = self._download(address)
        _keep(kept, content or b"")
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
        client = self._client = self._client or self._start_client()
        assert client.stdin is not None and client.stdout is not None
        with passing_over(OSError):
            print(address, file=client.stdin, flush=True)
        answer: dict[str, Any] = json.loads(client.stdout.readline() or '{"silence": "huggingface_hub does not load"}')
        if "silence" in answer:
            self._silence = f"{self.endpoint} does not answer ({answer['silence']})"
            raise Unanswered(self._silence)
        return answer

    def _start_client(self) -> subprocess.Popen[str]:
        import weakref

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


def _folder(path: str | Path) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _keep(path: Path | None, content: bytes) -> None:
    with passing_over(OSError):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{os.urandom(4).hex()}")
            draft.write_bytes(content)
            draft.replace(path)
