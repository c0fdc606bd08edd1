"""This writes the page as one file: on its own for the server, or with the runs in it."""

import base64
import gzip
import hashlib
import json
import logging
from collections.abc import Iterator
from importlib.resources import files
from itertools import permutations

from terminalbench.core.json_type import Json
from terminalbench.viewer.catalogue import Catalogue

log = logging.getLogger(__name__)

MAX_EMBEDDED = 200 * 2**20

_MAX_COMPARED = 6
_PLAYER = "player/asciinema-player"
_SCRIPTS = (
    *("documents", "elements", "runs", "audit", "grid", "comparison"),
    *("replay", "turns", "trial", "app"),
)


def page(embedded: str = "") -> str:
    def read(name: str) -> str:
        return files(__package__).joinpath("page", *name.split("/")).read_text(encoding="utf-8")

    ours = '"use strict";\n' + "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    scripts = (read(f"{_PLAYER}.min.js"), ours)
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in scripts)
    allowed = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    # A second guard: even markup that slipped in could run nothing, and reach nothing else.
    policy = (
        f"default-src 'none'; script-src {allowed} 'wasm-unsafe-eval'; style-src 'unsafe-inline'; "
        f"img-src data:; connect-src {'data:' if embedded else 'data: ' + repr('self')}"
    )
    return f"""<!doctype html>
<!-- The terminal player is asciinema-player, under the Apache License 2.0. -->
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">
<title>terminalbench</title>
<style>{read(f"{_PLAYER}.css")}{read("style.css")}</style></head>
<body><nav id="trail" aria-label="Breadcrumbs"></nav><main id="view" tabindex="-1"></main>
<footer id="keys"></footer><noscript>This page needs JavaScript.</noscript>
{embedded}
{"".join(f"<script>{text}</script>" for text in scripts)}
</body></html>
"""


def standalone(catalogue: Catalogue) -> str:
    """Each document is packed on its own, so that a large run opens as quickly as a small one."""
    packed = {"runs": _packed(runs := catalogue.overviews())}
    packed |= {"\0".join(request): _packed(one) for request, one in _comparisons(catalogue, runs)}
    trials: list[tuple[str, str, str, int]] = []
    for key, watched in catalogue.runs.items():
        packed[f"grid\0{key}"] = _packed(grid := watched.grid())
        trials += (
            (cell["outcome"], key, task["id"], number)
            for task in grid["tasks"]
            for number, cell in enumerate(task["cells"], 1)
        )
    for task_id in dict.fromkeys(task_id for _, _, task_id, _ in trials):
        packed[f"attempts\0{task_id}"] = _packed(catalogue.attempts(task_id))
    room = MAX_EMBEDDED - sum(map(len, packed.values()))
    # The trials that passed come last, in case there is no room for all.
    begun = sorted((each for each in trials if each[0] != "waiting"), key=lambda t: t[0] == "pass")
    for count, (_, key, task_id, number) in enumerate(begun):
        if room < 0:
            size, rest = MAX_EMBEDDED >> 20, len(begun) - count
            log.warning("The page is full at %d MB: %d trials are only in its grids.", size, rest)
            break
        content = _packed(catalogue.runs[key].attempt_view((task_id, number)))
        packed[f"trial\0{key}\0{task_id}\0{number}"] = content
        room -= len(content)
    text = json.dumps(packed).replace("<", "\\u003c")
    return page(f'<script id="embedded" type="application/json">{text}</script>')


def _comparisons(catalogue: Catalogue, runs: list[Json]) -> Iterator[tuple[list[str], object]]:
    """Those of the newest runs, each as it is first asked for and as a refusal offers it."""
    scored = sorted((run for run in runs if not run["retry"]), key=lambda run: run["created"])
    for a, b in permutations(scored[-_MAX_COMPARED:], 2):
        if a["dataset"] == b["dataset"]:
            pair = ["comparison", a["key"], b["key"]]
            yield [*pair, "all"], (answer := catalogue.document(*pair, "all"))
            if isinstance(answer, dict) and (offer := answer.get("offer")):
                request = [*pair, "common" if offer["common"] else "all", *offer["vary"]]
                yield request, catalogue.document(*request)


def _packed(document: object) -> str:
    return base64.b64encode(gzip.compress(json.dumps(document).encode(), 6, mtime=0)).decode()
