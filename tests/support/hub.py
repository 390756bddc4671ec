"""A mock of Hugging Face's hub on loopback, which the real huggingface_hub talks to."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import mlx.core as mx

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|preupload|commit)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_OUTPUT = "model-{:05}-of-{:05}.safetensors"


def files_of(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


def sharded_files(folder, count, scratch):
    """The folder's files, with its weights in `count` shards and an index."""
    files, weights, index = files_of(folder), mx.load(str(folder / "model.safetensors")), {}
    del files["model.safetensors"]
    for n in range(count):
        part = sorted(weights)[n * len(weights) // count : (n + 1) * len(weights) // count]
        name = _OUTPUT.format(n + 1, count)
        mx.save_safetensors(str(scratch / name), {key: weights[key] for key in part})
        files[name] = (scratch / name).read_bytes()
        index |= dict.fromkeys(part, name)
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": index}).encode()}


def refusal(status, message, code=None, headers=()):
    named = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return status, named | dict(headers), {"error": message}


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@dataclass
class MockHub:
    """`requests` has each one as `METHOD PATH`, followed by ` ranged` if it asks for a part."""

    url: str = ""
    commits: dict = field(default_factory=dict)  # (repository, commit) -> {path: bytes}
    refs: dict = field(default_factory=dict)  # (repository, branch) -> commit
    created: dict = field(default_factory=dict)  # repository -> whether it is private
    account: dict = field(
        default_factory=lambda: {"name": "Me", "auth": {"accessToken": {"role": "write"}}}
    )
    requests: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    on_request: object = None

    def publish(self, repository, files, branch="main"):
        commit = _digest(repr(sorted((name, _digest(x)) for name, x in files.items())).encode())
        self.commits[repository, commit], self.refs[repository, branch] = dict(files), commit
        return commit

    def fail(self, pattern, answer, times=10**6):
        """Give `answer` to the next requests that match. None cuts a file off half way."""
        self.faults.append([re.compile(pattern), answer, times])

    def downloads(self):
        """The weight files that were asked for whole."""
        found = (
            re.fullmatch(r"GET .*/resolve/\w+/(.*\.(safetensors|gguf|bin))", x)
            for x in self.requests
        )
        return [match[1] for match in found if match]

    def fault_for(self, request):
        for fault in self.faults:
            if fault[2] and fault[0].search(request):
                fault[2] -= 1
                return fault
        return None

    def answer(self, path, body, span):
        """-> the status, the headers, and bytes or JSON data."""
        if path == "/api/whoami-v2":
            return 200, {}, self.account
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if api := _API.fullmatch(path):
            repository, action, revision = api.groups()
        elif file := _FILE.fullmatch(path):
            repository, action, revision = file[1], "file", file[2]
        else:
            return refusal(404, "The mock has no such route.")
        if not any(name == repository for name, _ in self.refs):
            return refusal(404, "Repository not found", "RepoNotFound")
        revision = unquote(revision or "main")
        commit = self.refs.get((repository, revision), revision)
        if (files := self.commits.get((repository, commit))) is None:
            return refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        if action == "file":
            return self._file(files.get(unquote(file[3])), commit, span)
        if action in ("preupload", "commit"):
            return self._upload(repository, action, body)
        if action == "tree":
            entries = [(name, len(x), _digest(x)) for name, x in files.items()]
            return (
                200,
                {},
                [{"type": "file", "path": p, "size": s, "oid": o} for p, s, o in entries],
            )
        siblings = [{"rfilename": name} for name in files]
        return 200, {}, {"id": repository, "sha": commit, "siblings": siblings}

    def _file(self, data, commit, span):
        if data is None:
            return refusal(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}
        if not span:
            return 200, headers, data
        first, last = span.removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return 206, headers | {"Content-Range": span}, part

    def _create(self, asked):
        repository = f"{asked['organization'] or self.account['name']}/{asked['name']}"
        url = {"url": f"{self.url}/{repository}"}
        if (repository, "main") in self.refs:
            return 409, {}, url | {"error": "You already created this model repo"}
        self.created[repository] = asked.get("private") or asked.get("visibility") == "private"
        self.publish(repository, {})
        return 200, {}, url

    def _upload(self, repository, action, body):
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {}, {"files": [x | modes for x in json.loads(body)["files"]]}
        added = [x["value"] for x in map(json.loads, body.splitlines()) if x["key"] == "file"]
        commit = self.publish(
            repository, {x["path"]: base64.b64decode(x["content"]) for x in added}
        )
        return (
            200,
            {},
            {"commitOid": commit, "commitUrl": f"{self.url}/{repository}/commit/{commit}"},
        )


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        hub, path, span = self.server.hub, urlsplit(self.path).path, self.headers["Range"]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        hub.requests.append(request := f"{self.command} {unquote(path)}" + " ranged" * bool(span))
        if hub.on_request:
            hub.on_request(request)
        fault = hub.fault_for(request)
        status, headers, data = (fault and fault[1]) or hub.answer(path, body, span)
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault and not fault[1] else data)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = MockHub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
