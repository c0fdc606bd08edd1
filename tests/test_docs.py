"""The commands of the docs' guides run as they are written, and the links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import evaluate
from support.model_server import ModelServer, types_then_finishes
from support.trials import require_network
from terminalbench.authoring.starter import write_starter

ROOT = Path(__file__).parents[1]
GUIDES = ["writing", "viewing", "from/harbor", "from/tb", "from/agentcompass"]
GUIDES += [pytest.param("from/verifiers", marks=pytest.mark.exhaustive)]


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guides_commands_run(native, tmp_path, guide):
    require_network(native)
    write_starter(tmp_path / "tasks/my-task", "harbor", "host")
    evaluate("tasks", cwd=tmp_path)["run_dir"].rename(tmp_path / "RUN")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.DOTALL)
    # Serving a page goes on until it is stopped, and has tests of its own.
    script = re.sub(r"(?m)^tbench view(?!.*--output).*", "", "".join(blocks))
    folders = (ROOT / "bin", Path(sys.executable).parent, os.environ["PATH"])
    with ModelServer(types_then_finishes("echo 42 > sum.txt\n", duration=0.5)) as server:
        env = os.environ | {"PATH": os.pathsep.join(map(str, folders)), "HF_HOME": str(tmp_path)}
        env |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "made-up"}
        place = {"cwd": tmp_path, "env": env, "stdin": subprocess.DEVNULL, "text": True}
        said = subprocess.check_output(["bash", "-ec", script], **place)
    assert re.search(r"100\.0% of all|reward: avg - 1\.0", said), said


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_source_file_that_the_architecture_names_exists():
    named = re.findall(r"`((?!tests/)[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named and [n for n in named if not (ROOT / "src/terminalbench" / n).exists()] == []


def test_the_architecture_lists_each_stored_format_once():
    name = re.compile(r"terminalbench\.[\w-]+\.v\d+")
    written = {n for file in ROOT.glob("src/**/*.py") for n in name.findall(file.read_text())}
    assert sorted(name.findall((ROOT / "docs/architecture.md").read_text())) == sorted(written)
