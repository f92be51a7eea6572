"""As much of the Hugging Face hub as jobctl and the libraries ask for, on 127.0.0.1."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "a" * 40
_ADDRESS = re.compile(r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class FakeHub:
    def __init__(self):
        self.repositories, self.gated, self.requests = {}, set(), []
        self.commit, self.url = COMMIT, None
        self.history, self.tokens, self.renamed = {}, {}, {}
        self.whoami = (401, "RepoNotFound")

    def add(self, name, files):
        self.repositories[name] = {
            path: text.encode() if isinstance(text, str) else text for path, text in files.items()
        }

    def move_on(self, commit):
        """What is there now stays, under the commit that it had."""
        self.history[self.commit], self.commit = dict(self.repositories), commit

    def commit_in(self, path):
        return next((each for each in self.history if each in path), self.commit)

    def answer(self, path, body, authorization=None):
        """The status, and the body or an error's code."""
        self.requests.append(path)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self.repositories.setdefault(name, {})
            return 200, {"url": f"{self.url}/{name}"}
        if not (found := _ADDRESS.fullmatch(path)) or "datasets-server" in path or path.startswith("/api/whoami"):
            return self.whoami if "whoami" in path else (404, "EntryNotFound")
        name, action, revision, file = found.groups()
        if name in self.renamed:
            return 307, path.replace(name, self.renamed[name])
        is_refused = name in self.tokens and authorization != f"Bearer {self.tokens[name]}"
        if name not in self.repositories or name in self.gated or is_refused:
            return 401, "GatedRepo" if name in self.gated else "RepoNotFound"
        if revision not in (None, "main", self.commit, *self.history):
            return 404, "RevisionNotFound"
        files = self.history.get(revision, self.repositories)[name]
        entries = [
            {"type": "file", "path": each, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for each, content in files.items()
        ]
        if action == "resolve":
            return (200, files[file]) if file in files else (404, "EntryNotFound")
        if action == "tree":
            return (404, "EntryNotFound") if file else (200, entries)
        if action == "paths-info":
            return 200, [entry for entry in entries if entry["path"] in body.decode()]
        if action == "preupload":
            return 200, {
                "files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            }
        if action == "commit":
            parts = [json.loads(line) for line in body.splitlines()]
            files |= {
                each["value"]["path"]: base64.b64decode(each["value"]["content"])
                for each in parts
                if each["key"] == "file"
            }
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{self.commit}", "commitOid": self.commit}
        return 200, {"id": name, "sha": self.commit_in(path), "siblings": [{"rfilename": each} for each in files]}


@contextlib.contextmanager
def serving():
    hub = FakeHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = hub.answer(unquote(self.path.partition("?")[0]), sent, self.headers.get("Authorization"))
            headers = {"X-Repo-Commit": hub.commit_in(self.path)} | ({} if status == 200 else {"X-Error-Code": body})
            headers |= {"Location": body} if status == 307 else {}
            body = b"" if status != 200 else body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header, value in (
                headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Content-Length": len(body)}
            ).items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
