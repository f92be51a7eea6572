"""As much of the Hugging Face hub as `load_dataset` asks for, on 127.0.0.1."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


@contextlib.contextmanager
def serving(repository, files):
    entries = [
        {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(text.encode()).hexdigest()}
        for name, text in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "datasets-server" in path:
                body = None
            elif "/resolve/" in path:
                body = files.get(name)
            elif "/tree/" in path:
                body = json.dumps(entries) if name in (COMMIT, "main") else None
            elif "/paths-info/" in path:
                asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
                body = json.dumps([entry for entry in entries if entry["path"] in asked])
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings})
            self.send_response(404 if body is None else 200)
            headers = {"X-Repo-Commit": COMMIT, "Content-Length": len(body or "")}
            if body is None:
                headers["X-Error-Code"] = "EntryNotFound"
            else:
                headers["ETag"] = f'"{hashlib.sha1(body.encode()).hexdigest()}"'
            for header, value in headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write((body or "").encode())

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
