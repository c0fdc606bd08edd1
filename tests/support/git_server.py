"""A real git server on loopback: `git http-backend` behind HTTP, which also serves plain files."""

import base64
import json
import os
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from support.loopback import LoopbackServer
from support.programs import require

_ISOLATED = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(
        [require("git"), *identity, *arguments],
        cwd=directory,
        env={"PATH": os.environ["PATH"], **_ISOLATED},
        check=True,
        capture_output=True,
        text=True,
    ).stdout.strip()


class GitServer(LoopbackServer):
    """Use as a context manager. Repositories and published files live in `root`."""

    def __init__(self, root):
        super().__init__(_Handler)
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.requests = []
        self.login = None
        """`user:password`, if one is required."""
        self.old_protocol = False
        """Like servers before git 2.18, which send only the tips of branches by name."""

    def commit(self, repository, files, branch="main"):
        """Add `files` (path: text or bytes) to the repository at `{url}/{repository}`."""
        directory = self.root / repository
        if not (directory / ".git").exists():
            directory.mkdir(parents=True, exist_ok=True)
            git(directory, "init", "--initial-branch=main")
        if branch != "main":
            git(directory, "checkout", "-B", branch)
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        git(directory, "add", "--all")
        git(directory, "commit", "--allow-empty", "--message=Change")
        commit = git(directory, "rev-parse", "HEAD")
        if branch != "main":
            git(directory, "checkout", "main")
        return commit

    def publish(self, name, document):
        """Serve a JSON document, such as a registry, and return its URL."""
        (self.root / name).write_text(json.dumps(document))
        return f"{self.url}/{name}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner = self.server.owner
        owner.requests.append(f"{self.command} {self.path}")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        token = base64.b64encode((owner.login or "").encode()).decode()
        if owner.login and self.headers.get("Authorization") != f"Basic {token}":
            return self._reply(401, {"WWW-Authenticate": 'Basic realm="test"'}, b"")
        if path.endswith(".json"):
            file = owner.root / Path(path).name
            return self._reply(*((200, {}, file.read_bytes()) if file.exists() else (404, {}, b"")))
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(owner.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": "" if owner.old_protocol else self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        output = subprocess.run(
            ["git", "http-backend"], input=body, env=variables | _ISOLATED, capture_output=True
        ).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self._reply(int(headers.pop("Status", "200")[:3]), headers, content)

    do_POST = do_GET

    def _reply(self, status, headers, content):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.server.owner.send(self.wfile, content, may_stall=b"PACK" in content)

    def log_message(self, *arguments):
        pass
