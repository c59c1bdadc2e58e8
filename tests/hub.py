"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
ROUTE = re.compile(r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?")


class Hub(ThreadingHTTPServer):
    """`repos` maps a Hub id to a folder. Those that the owner "gated" has refuse their files."""

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloads = repos, Counter()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, action, revision, name = ROUTE.match(self.path).groups()
        if repo not in self.server.repos:
            return self._reply(401, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self._reply(404, X_Error_Code="RevisionNotFound")
        files = {path.name: path.read_bytes() for path in self.server.repos[repo].iterdir()}
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, json.dumps(info).encode())
        if repo.startswith("gated/"):
            return self._reply(401, X_Error_Code="GatedRepo")
        self.server.downloads[name] += self.command == "GET"
        return self._reply(200, files[name], ETag=_digest(files[name]), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@contextmanager
def serve_hub(repos):
    with Hub(repos) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _digest(data):
    return hashlib.sha1(data).hexdigest()
