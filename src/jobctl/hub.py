"""A model's small files, such as its config, for the login side. Importing huggingface_hub would double a submit."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

_TIMEOUT_S, _FRESH_S = 3, 86400
_TRUE = ("1", "on", "yes", "true")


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
        self.home = home = Path(
            env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        ).expanduser()
        self.downloads = Path(env.get("HF_HUB_CACHE") or home / "hub").expanduser()
        self._token, self._token_file = env.get("HF_TOKEN"), Path(env.get("HF_TOKEN_PATH") or home / "token")
        self._cache_dir = cache_dir
        self._held: dict[tuple[str, str, str | None], str] = {}
        self.whole: set[str] = set()  # the snapshots that are known to lack nothing
        self._silence = "HF_HUB_OFFLINE is set" if env.get("HF_HUB_OFFLINE", "").lower() in _TRUE else None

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
            with contextlib.suppress(OSError):
                commit = ref.read_text().strip()
                break
        folder = repository / "snapshots" / self._held.get(("model", model, revision), commit)
        return folder if os.path.isdir(folder) else None

    def dataset_card(self, name: str, revision: str | None) -> bytes | None:
        return self._remembered(f"datasets/{name}/resolve/{(revision or 'main').replace('/', '%2F')}/README.md")

    def commit_of(self, name: str, revision: str | None, kind: str = "model") -> str | None:
        """What the revision stands for now. None if the hub does not say."""
        address = f"api/{kind}s/{name}/revision/{(revision or 'main').replace('/', '%2F')}"
        with contextlib.suppress(Denied, Unanswered, ValueError, KeyError):
            commit = str(json.loads(self._download(address) or b"")["sha"])
            if kind == "model":
                _keep(self._last_answer(name, revision), commit.encode())
            return commit
        return None

    def _last_answer(self, model: str, revision: str | None) -> Path | None:
        return self._kept(f"{model}@{revision or 'main'}")

    def _kept(self, address: str) -> Path | None:
        return self._cache_dir and self._cache_dir / "hub" / f"{self.endpoint}/{address}".replace("/", "|")[-200:]

    def greet(self) -> None:
        """Raises Unanswered unless it answers, with or without a token."""
        with contextlib.suppress(Denied):
            self._download("api/whoami-v2")

    def _remembered(self, address: str) -> bytes | None:
        kept = self._kept(address)
        with contextlib.suppress(OSError):
            if kept and (self._silence or time.time() - kept.stat().st_mtime < _FRESH_S):
                return kept.read_bytes() or None
        content = self._download(address)
        _keep(kept, content or b"")
        return content

    def _download(self, address: str) -> bytes | None:
        if self._silence:
            raise Unanswered(self._silence)
        import http.client
        import urllib.error
        import urllib.parse
        import urllib.request

        token = self._token or (self._token_file.read_text() if os.access(self._token_file, os.R_OK) else "")
        try:
            request = urllib.request.Request(f"{self.endpoint}/{urllib.parse.quote(address, safe='/%')}")
            if token.strip():  # never passed on to another host
                request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                content: bytes = response.read()
                return content
        except urllib.error.HTTPError as error:
            # Without a token, the hub answers 401 for what is private and for what does not exist.
            code = error.headers.get("X-Error-Code") or ("RepoNotFound" if error.code == 401 else None)
            # A mirror gives no code. Only for the file that every model has does that leave a doubt.
            is_missing_on_a_mirror = error.code == 404 and code is None and not address.endswith("/config.json")
            if code == "EntryNotFound" or is_missing_on_a_mirror:
                return None
            if code in ("RepoNotFound", "RevisionNotFound", "GatedRepo") and error.url == request.full_url:
                raise Denied(code) from None
            raise Unanswered(f"{self.endpoint} answers {error.code}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._silence = f"{self.endpoint} does not answer ({getattr(error, 'reason', error)})"
            raise Unanswered(self._silence) from None


def _keep(path: Path | None, content: bytes) -> None:
    with contextlib.suppress(OSError):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{os.urandom(4).hex()}")
            draft.write_bytes(content)
            draft.replace(path)
