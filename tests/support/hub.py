"""A stand-in for Harbor's hub on loopback: its tables behind a little PostgREST, and its storage.

It knows no query by heart. It evaluates `select` and the filters over the tables, and refuses a
column or relation that they lack.
"""

import hashlib
import io
import json
import re
import tarfile
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from support.loopback import LoopbackServer

KEY = "sb_publishable_made-up"
LOGIN = "sk-harbor-made_up"
_TOKEN = "made.up.token"
_MAX_ROWS = 1000
_ITEM = re.compile(r"(?:(\w+):)?([\w*]+)(!inner)?(\()?")


def archive_of(files):
    """`files` is path: text, or a list of such pairs. A path may be a TarInfo."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for path, text in sorted(files.items()) if isinstance(files, dict) else files:
            info = path if isinstance(path, tarfile.TarInfo) else tarfile.TarInfo(path)
            info.size, info.mode = len(text.encode()), 0o755 if text.startswith("#!") else 0o644
            tar.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Hub(LoopbackServer):
    """Use as a context manager. `environ` points Harbor and terminalbench at it."""

    def __init__(self):
        super().__init__(_Handler)
        self.tables, self.objects = defaultdict(list), {}
        self.requests = []
        """Each is (method, path, query, body)."""
        self.failures = []
        """Statuses with which to answer the next requests."""
        self._by_id = {}
        self.environ = {
            "HARBOR_SUPABASE_URL": self.url,
            "HARBOR_SUPABASE_PUBLISHABLE_KEY": KEY,
            "no_proxy": "127.0.0.1",
        }

    @property
    def downloads(self):
        """The names of the tasks whose archives were asked for."""
        return sorted(path.split("/")[-3] for _, path, *_ in self.requests if "/storage/" in path)

    def publish_task(self, name, files, *tags, archive=None, digest=None, private=False):
        """Returns the version's row."""
        lines = (f"{path}\0{_sha256(text)}\n" for path, text in sorted(files.items()))
        digest = digest or _sha256("".join(lines))
        path = f"packages/{name}/{digest}/dist.tar.gz"
        self.objects[path] = archive or archive_of(files)
        return self._version("task", name, digest, tags, private, archive_path=path)

    def publish_dataset(self, name, tasks, *tags, files=None, private=False):
        """`tasks` are rows from `publish_task`. Returns the version's row."""
        hashes = {path: _sha256(text) for path, text in sorted((files or {}).items())}
        text = ",".join(sorted(task["content_hash"] for task in tasks))
        text += ";" + ",".join(map(":".join, hashes.items())) if files else ""
        row = self._version("dataset", name, _sha256(text), tags, private)
        within = {"dataset_version_id": row["id"]}
        for task in tasks:
            self._add("dataset_version_task", task_version_id=task["id"], **within)
        for path, hashed in hashes.items():
            stored = f"packages/{name}/{hashed}/{path}"
            self.objects[stored] = content = files[path].encode()
            file = {"path": path, "storage_path": stored, "size_bytes": len(content)}
            self._add("dataset_version_file", content_hash=hashed, **file, **within)
        return row

    def _add(self, table, **columns):
        self.tables[table].append(row := {"id": str(uuid.uuid4()), **columns})
        self._by_id[row["id"]] = row
        return row

    def _where(self, table, **columns):
        return [row for row in self.tables[table] if columns.items() <= row.items()]

    def _one(self, table, **columns):
        return next(iter(self._where(table, **columns)), None) or self._add(table, **columns)

    def _version(self, kind, name, digest, tags, private, **more):
        org, _, short = name.partition("/")
        package = self._one(
            "package", name=short, type=kind, org_id=self._one("org", name=org)["id"]
        )
        package["visibility"] = "private" if private else "public"
        within = {"package_id": package["id"]}
        row = self._add(
            f"{kind}_version",
            revision=len(self._where(f"{kind}_version", **within)) + 1,
            content_hash=digest,
            description=f"About {name}",
            **dict.fromkeys(("published_at", "published_by")),
            **dict.fromkeys(("yanked_at", "yanked_by", "yanked_reason")),
            **within,
            **more,
        )
        for tag in ("latest", *tags):
            self._one(f"{kind}_version_tag", tag=tag, **within)[f"{kind}_version_id"] = row["id"]
        return row

    def _is_visible(self, row, is_member):
        return (
            is_member or self._by_id.get(row.get("package_id"), row).get("visibility") != "private"
        )

    def select(self, table, query, is_member):
        query = dict(query)
        items, _ = _parse(query.pop("select"))
        start, limit = int(query.pop("offset", 0)), min(int(query.pop("limit", 10**9)), _MAX_ROWS)
        column, _, direction = query.pop("order", "id").partition(".")
        rows = sorted(self.tables[table], key=lambda r: r[column], reverse=direction == "desc")
        shaped = (self._shape(table, row, items, query, is_member) for row in rows)
        return [row for row in shaped if row is not None][start : start + limit]

    def _shape(self, table, row, items, filters, is_member):
        for column, test in filters.items():
            if "." not in column and test != f"eq.{row[column]}":
                return None
        if not self._is_visible(row, is_member):
            return None
        shaped = {}
        for alias, name, is_inner, nested in items:
            below = {
                k.partition(".")[2]: v for k, v in filters.items() if k.startswith(f"{alias}.")
            }
            if nested is None:
                shaped |= row if name == "*" else {alias: row[name]}
            elif name.endswith("_id"):
                parent = self._by_id[row[name]]
                shaped[alias] = self._shape(name[:-3], parent, nested, below, is_member)
                if is_inner and shaped[alias] is None:
                    return None
            elif not name.startswith(f"{table}_"):
                raise KeyError(name)
            else:
                children = self._where(name, **{f"{table}_id": row["id"]})
                shaped[alias] = (
                    [{"count": len(children)}]
                    if nested[0][1] == "count"
                    else [self._shape(name, child, nested, below, is_member) for child in children]
                )
        return shaped

    def resolve_task(self, is_member, p_org, p_name, p_ref):
        for org in self._where("org", name=p_org):
            for package in self._where("package", org_id=org["id"], name=p_name, type="task"):
                for row in self._where("task_version", package_id=package["id"]):
                    tags = self._where("task_version_tag", task_version_id=row["id"])
                    refs = [str(row["revision"]), f"sha256:{row['content_hash']}"]
                    if p_ref in refs + [tag["tag"] for tag in tags]:
                        return row if self._is_visible(row, is_member) else None
        return None


def _parse(text):
    """A `select`'s items as (alias, name, is inner, nested items), and the text after them."""
    items = []
    while found := _ITEM.match(text := text.lstrip(", ")):
        nested, text = _parse(text[found.end() :]) if found[4] else (None, text[found.end() :])
        items.append((found[1] or found[2], found[2], bool(found[3]), nested))
    return items, text[1:]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, address = self.server.owner, urlsplit(self.path)
        path, query = unquote(address.path), sorted(parse_qsl(address.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        hub.requests.append((self.command, path, query, body))
        is_member = self.headers.get("Authorization") == f"Bearer {_TOKEN}"
        if hub.failures:
            return self._send(hub.failures.pop(0), {"message": "scripted"})
        if self.headers.get("apikey") != KEY:
            return self._send(401, {"message": "wrong key"})
        if path == "/functions/v1/api-key-exchange":
            granted = {"access_token": _TOKEN, "expires_in": 900}
            return self._send(200, granted) if body == {"api_key": LOGIN} else self._send(401, {})
        if path == "/rest/v1/rpc/resolve_task_version":
            return self._send(200, hub.resolve_task(is_member, **body))
        if content := hub.objects.get(path.removeprefix("/storage/v1/object/packages/")):
            return self._send(200, content)
        if self.command == "POST" and path.endswith("_download"):
            return self._send(201, b"")
        if not path.startswith("/rest/v1/"):
            return self._send(400, {"statusCode": "404", "error": "not_found", "message": "none"})
        try:
            return self._send(200, hub.select(path.removeprefix("/rest/v1/"), query, is_member))
        except KeyError as error:
            return self._send(400, {"code": "42703", "message": f"no column {error}"})

    do_POST = do_GET

    def _send(self, status, answer):
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.server.owner.send(self.wfile, content, may_stall=isinstance(answer, bytes))
