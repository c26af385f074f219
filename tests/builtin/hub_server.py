"""A stand-in for the Hub: its listing and file routes, and a CDN on another port."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.builtin.loopback import Reply, Server, file_reply

TOKEN = "hf_dummy_owner"
STRANGER = "hf_dummy_stranger"

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LARGE = (".safetensors", ".bin", ".onnx", ".pth")


@dataclass
class _Repo:
    access: str
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


def _error(status, code=None, message="", **headers):
    headers |= {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return Reply(status, json.dumps({"error": message}).encode(), headers)


def _digest(data):
    return hashlib.sha256(data).hexdigest()


class Hub:
    def __init__(self):
        self.api = Server(self._answer)
        self.cdn = Server(self._blob)
        self.ranges = True
        self._repos = {}
        self._blobs = {}

    def publish(self, repo_id, files, branch="main", access="public"):
        """Make a commit, and return its hash."""
        repo = self._repos.setdefault(repo_id, _Repo(access))
        commit = _digest(f"{repo_id} {len(repo.commits)}".encode())[:40]
        repo.commits[commit], repo.refs[branch] = files, commit
        self._blobs |= {_digest(data): data for data in files.values()}
        return commit

    def downloads(self):
        """The names of the large files that were asked for whole, with repeats."""
        whole = [r for r in self.cdn.log if r.method == "GET" and r.start is None]
        return sorted(request.path.split("/", 2)[2] for request in whole)

    def _blob(self, request):
        return file_reply(request, self._blobs[request.path.split("/")[1]], self.ranges)

    def _answer(self, request):
        listing, file = _LISTING.fullmatch(request.path), _FILE.fullmatch(request.path)
        if not (route := listing or file):
            return _error(404)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN, STRANGER):
            return _error(401, message="Invalid credentials in Authorization header")
        repo = self._repos.get(route[1])
        if repo is None or (repo.access == "private" and token != TOKEN):
            if token:
                return _error(404, "RepoNotFound", "Repository not found")
            return _error(401, message="Invalid username or password.")
        revision = route[2] or "main"
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return _error(404, "RevisionNotFound", "Invalid rev id")
        if listing:
            return self._listing(route[1], commit, repo.commits[commit])
        if repo.access == "gated" and token != TOKEN:
            return _error(403 if token else 401, "GatedRepo", "Access is restricted.")
        return self._file(request, commit, route[3], repo.commits[commit].get(route[3]))

    def _listing(self, repo_id, commit, files):
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        for entry, data in zip(siblings, files.values(), strict=True):
            entry["blobId"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            if entry["rfilename"].endswith(_LARGE):
                entry["lfs"] = {"size": len(data), "sha256": _digest(data), "pointerSize": 130}
        body = json.dumps({"id": repo_id, "sha": commit, "siblings": siblings})
        return Reply(200, body.encode(), {"Content-Type": "application/json"})

    def _file(self, request, commit, name, data):
        headers = {"X-Repo-Commit": commit}
        if data is None:
            return _error(404, "EntryNotFound", "Entry not found", **headers)
        if not name.endswith(_LARGE):
            reply = file_reply(request, data)
            return Reply(reply.status, reply.body, reply.headers | headers)
        headers["Location"] = f"{self.cdn.url}/{_digest(data)}/{name}"
        headers |= {"X-Linked-Etag": f'"{_digest(data)}"', "X-Linked-Size": len(data)}
        return Reply(302, b"", headers)
