"""A Hugging Face Hub on loopback, with one repository."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "org/name"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.lists_files = True  # some mirrors do not
        self.honours_ranges = True  # nor this
        self.fault = lambda method, filename: None  # may give a status, or a status and headers, to answer with
        self.midway = lambda filename: None  # runs when half of a file has been sent
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        """Makes a commit of {name: bytes} the head of main, and returns it."""
        commit = f"{len(self.commits) + 1:x}" * 40
        self.commits[commit] = files
        return commit

    def reply(self, method, path, wanted_range):
        head = [*self.commits][-1]
        asked = re.fullmatch(rf"/{REPO}/resolve/([^/]+)/(.+)", path)
        if fault := self.fault(method, asked[2] if asked else None):
            return (*fault, b"") if isinstance(fault, tuple) else (fault, {}, b"")
        if REPO not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not asked:
            return self._api(path, head)
        commit = head if asked[1] == "main" else asked[1]
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers, data = {"X-Repo-Commit": commit}, self.commits[commit].get(asked[2])
        if data is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if self.honours_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", wanted_range)):
            return 206, headers, data[int(span[1]) : int(span[2]) + 1]
        return 200, headers | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data

    def _api(self, path, head):
        if "/tree/" not in path:
            return 200, {}, json.dumps({"id": REPO, "sha": head}).encode()
        if not self.lists_files:
            return 404, {}, b""
        files = self.commits.get(path.rpartition("/")[2], self.commits[head])
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        return 200, {}, json.dumps(tree).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, headers, body = self.server.reply(self.command, path, self.headers.get("Range", ""))
        with contextlib.suppress(OSError):  # the client has left
            self.send_response(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2])
                self.server.midway(path.rpartition("/")[2])
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
