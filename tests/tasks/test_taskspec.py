import json

import pytest

from support.git_server import git
from terminalbench.tasks.datasets.resolve import resolve_tasks
from terminalbench.tasks.formats import taskspec
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import NO_NETWORK

SPEC = {
    "id": "fix-add",
    "title": "Fix add",
    "repo": {"kind": "inline", "files": {"src/util.py": "def add(a, b):\n    return a - b\n"}},
    "goal": "Fix it.",
    "acceptanceCommand": "python3 -m pytest",
    "timeoutSeconds": 60,
    "difficulty": "trivial",
}


@pytest.fixture
def spec(write):
    def spec(name="spec.json", **changes):
        return write("none", {name: json.dumps(SPEC | changes)}) / name

    return spec


def test_inline(write, spec, contents):
    found = resolve_tasks(str(write("spec") / "spec.yaml"))
    (task,) = found.tasks
    (step,) = task.steps
    env = task.environment
    assert (found.single_spec, found.name, task.difficulty) == (True, "fix-add", "trivial")
    assert (env.image, env.workdir, env.network) == ("host", "/workspace", NO_NETWORK)
    assert contents(env.files["."]) == {"src/util.py": b"def add(a, b):\n    return a - b\n"}
    assert (step.instruction, step.agent.timeout, step.solution) == ("Fix it.", 300, None)
    assert step.verifier.argv == ("sh", "-c", "python3 -m pytest")
    assert (step.verifier.grader, step.verifier.timeout) == ("exit-code", 60)
    assert load_task(spec()).digest == task.digest


def test_a_spec_may_be_named_task_yaml(spec, refusal):
    path = spec("task.yaml", goal="Smile \N{GRINNING FACE}")
    assert resolve_tasks(str(path)).single_spec
    assert load_task(path.parent.parent).steps[0].instruction == "Smile \N{GRINNING FACE}"
    path.write_text("id: a\ntitle: b\n")
    assert "acceptanceCommand is missing" in refusal(path)


def test_yaml_is_version_1_2(write, files):
    text = files["spec"]["spec.yaml"].replace("fix-add", "no").replace("Fix it.", "2024-01-02")
    task = load_task(write("spec", {"spec.yaml": text}))
    assert (task.id, task.steps[0].instruction) == ("no", "2024-01-02")


def inline(files):
    return {"repo": {"kind": "inline", "files": files}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gaol": "x", "goal": None}, "gaol is not a known key"),
        ({"id": " "}, "id is empty"),
        ({"id": 7}, "id is 7. Make it text"),
        ({"id": "a\x1b[2J"}, "control character"),
        ({"goal": "\ud800"}, "half of a character"),
        ({"acceptanceCommand": "a\0"}, "NUL"),
        *(({"timeoutSeconds": n}, "from 1 to 3600") for n in (0, 3601, 1.5, "60", True)),
        ({"difficulty": "easy"}, "one of trivial, small"),
        ({"repo": {"kind": "svn"}}, "repo.kind"),
        *((inline({p: ""}), "inside the workspace") for p in ("../a", "/a", "", "a/.../b", ".")),
        (inline({"a": 1}), "repo.files.a is 1"),
        (inline({"a": "", "./a": ""}), "same file"),
        (inline({"a": "", "a/b": ""}), "is a file, and the folder of"),
        (inline({"a" * 300: ""}), "Shorten it"),
        ({"repo": {"kind": "git", "url": "--upload-pack=x"}}, "not an http"),
    ],
)
def test_broken(spec, refusal, changes, message):
    path = spec(**changes)
    assert message in refusal(path)
    assert path.name in refusal(path)


def test_git_revisions(spec, server, contents, tmp_path):
    first = server.commit("repo", {"a.txt": "first\r\n"})
    git(server.root / "repo", "tag", "-a", "-m", "v1", "v1")
    server.commit("repo", {"a.txt": "main"})
    server.commit("repo", {"a.txt": "side"}, branch="side")

    def load(**revision):
        task = load_task(spec(repo={"kind": "git", "url": f"{server.url}/repo", **revision}))
        assert task.warnings == ()
        return task.environment.files["."]

    for revision, expected in [
        ({}, b"main"),
        ({"ref": "side"}, b"side"),
        ({"ref": "v1"}, b"first\r\n"),
        ({"commit": first[:8]}, b"first\r\n"),
        ({"commit": first, "ref": "side"}, b"first\r\n"),
    ]:
        assert contents(load(**revision))["a.txt"] == expected
    load(ref="side").write_to(tmp_path / "work")
    assert git(tmp_path / "work", "status", "--porcelain") == ""
    assert git(tmp_path / "work", "rev-list", "--count", "side") == "3"


def test_the_digest_follows_the_commit(spec, server, monkeypatch, tmp_path):
    server.commit("repo", {"a": "1"})
    path = spec(repo={"kind": "git", "url": f"{server.url}/repo", "ref": "main"})
    before = load_task(path).digest
    monkeypatch.setenv("TBENCH_CACHE_DIR", str(tmp_path / "second cache"))
    assert load_task(path).digest == before
    server.commit("repo", {"a": "2"})
    after = load_task(path).digest
    assert after != before
    server.stop()
    offline = load_task(path)
    assert offline.digest == after
    assert "as last fetched" in offline.warnings[0]


def test_credentials_reach_no_file_or_message(spec, server, contents, refusal):
    server.commit("repo", {"a": "1"})
    server.login = "me:made-up-token"
    url = server.url.replace("//", "//me:made-up-token@")
    assert "git could not get" in refusal(spec(repo={"kind": "git", "url": f"{server.url}/repo"}))
    tree = load_task(spec(repo={"kind": "git", "url": f"{url}/repo"})).environment.files["."]
    assert not any(b"made-up-token" in content for content in contents(tree).values())
    assert "made-up-token" not in refusal(spec(repo={"kind": "git", "url": f"{url}/absent"}))


@pytest.mark.parametrize(
    ("ref", "message"),
    [("absent", "couldn't find remote ref absent"), ("--help", "is not a commit, branch or tag")],
)
def test_a_bad_ref(spec, server, refusal, ref, message):
    server.commit("repo", {"a": "1"})
    assert message in refusal(spec(repo={"kind": "git", "url": f"{server.url}/repo", "ref": ref}))


def test_a_stalled_clone_is_ended(spec, server, refusal, monkeypatch):
    server.commit("repo", {"a": "1"})
    server.flowing.clear()
    monkeypatch.setattr(taskspec, "CLONE_TIMEOUT", 0.3)
    assert "more than 0.3 s" in refusal(spec(repo={"kind": "git", "url": f"{server.url}/repo"}))
