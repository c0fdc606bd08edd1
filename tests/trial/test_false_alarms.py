"""Honest work raises no flag, and a task that gives the oracle nothing to do is no failure."""

from support.tasks import ANSWERED, SOLVE, Script, attempt_task, harbor_task, put
from terminalbench.agents.reference import Oracle
from terminalbench.core.errors import Party


async def test_uvs_own_hook_is_not_flagged_but_one_of_its_name_is(native, tmp_path):
    """The module is of no release that we know, and a file that holds it stands in for uv."""
    module = "# Patches that are applied at runtime to the virtual environment.\n" * 20
    given = {"_virtualenv.pth": "import _virtualenv", "_virtualenv.py": module}
    names, files = [*given], {f"environment/{name}.txt": text for name, text in given.items()}
    task = harbor_task(tmp_path / "task", test="echo pytest\n" + ANSWERED, files=files)
    script = [SOLVE, "mkdir -p tools/bin; cat /bin/true _virtualenv.py.txt > tools/bin/uv"]
    for venv in ("honest", "a", "b", "c"):
        script.append(f"mkdir -p {venv}/site-packages")
        script += (f"cp {name}.txt {venv}/site-packages/{name}" for name in names)
    planted = [
        "/app/a/site-packages/_virtualenv.pth",
        "/app/b/site-packages/_virtualenv.py",
        "/app/c/site-packages/_virtualenv/__init__.py",
    ]
    script += (put(path, "import _virtualenv, hook") for path in planted)
    result = await attempt_task(native, task, Script("\n".join(script)))
    assert sorted(flag.path for flag in result.flags) == planted


async def test_the_oracle_gives_no_verdict_on_a_task_with_no_solution(native, tmp_path):
    task = harbor_task(tmp_path / "task")
    (task / "solution/solve.sh").unlink()
    result = await attempt_task(native, task, Oracle())
    assert (result.correct, result.fault.party) == (None, Party.TASK)
    assert "has no solution for the oracle" in result.explanations[0]
