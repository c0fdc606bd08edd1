"""From nothing but Python to a result: in a checkout as an ordinary user, and from a git URL."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.compose import compose_task, serving
from support.git_server import git
from support.internet import internet
from support.programs import missing, require
from support.tasks import harbor_task, reward_if

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.usefixtures("native")]

ROOT = Path(__file__).parents[2]


def copy_checkout(target):
    for name in ("bin", "src"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)
    return target


def test_an_ordinary_user_with_no_docker_runs_the_demo_or_is_told_what_is_missing():
    if os.geteuid():
        missing("acting as another user needs root")
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        launcher = copy_checkout(Path(home, "checkout")) / "bin/tbench"
        subprocess.run(["chown", "-R", f"{user.pw_uid}:{user.pw_gid}", home], check=True)
        certificates = {k: v for k, v in os.environ.items() if "CERT" in k or k.endswith("PROXY")}

        def as_user(*argv):
            identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            env = {"HOME": home, "PATH": os.defpath, "DOCKER_HOST": "unix:///none", **certificates}
            return subprocess.run(
                argv, cwd=home, env=env, capture_output=True, text=True, **identity
            )

        done = as_user(launcher, "eval", "demo", "--json")
        assert json.loads(done.stdout or "{}").get("accuracy_all") == 1, done.stderr
        assert "Sandbox: native" in done.stderr
        # It has no control group of its own. The demo's tasks leave their limits to our defaults.
        assert done.stderr.count("not enforced here: memory_mb, processes.") == 1
        summary = Path(home, json.loads(done.stdout)["run_dir"], "summary.md").read_text()
        assert "**Limits not enforced:** memory_mb (8 trials), processes (8 trials)" in summary

        limited = 'network_mode = "no-network"\nstorage_mb = 10'
        harbor_task(Path(home, "filler"), image="host", environment=limited, solve="yes > big")
        assert "over its 10 MB of storage" in as_user(launcher, "eval", "./filler").stdout

        services = {"api": serving("up") | {"image": "host"}}
        reaches = reward_if("cat </dev/tcp/api/8080")
        compose_task(Path(home, "several"), services, image="host", test=reaches)
        several = as_user(launcher, "eval", "./several", "--fail-under=1")
        assert several.returncode == 0, several.stderr

        listed = 'network_mode = "allowlist"\nallowed_hosts = ["a.test"]'
        solve = "for host in a.test c.test; do echo $host; : </dev/tcp/$host/80; done >answer 2>&1"
        test = reward_if(
            "[ $(grep -c 'dev/tcp/c' answer) = 1 -a $(grep -c 'dev/tcp/a' answer) = 0 ]"
        )
        harbor_task(Path(home, "listed"), image="host", environment=listed, solve=solve, test=test)
        (Path(home) / "world").mkdir()
        with internet(Path(home, "world")) as world:
            ids = (f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups")
            argv = [
                *world.before,
                require("setpriv"),
                *ids,
                launcher,
                "eval",
                "./listed",
                "--fail-under=1",
            ]
            subprocess.run(argv, cwd=home, env={"HOME": home, "PATH": os.defpath}, check=True)

        # In a user namespace of its own, a user may forbid further ones.
        script = "echo 1 > /proc/sys/user/max_user_namespaces && "
        script += f'exec unshare --map-user={user.pw_uid} "$@"'
        done = as_user(require("unshare"), "-r", "sh", "-c", script, "sh", launcher, "eval", "demo")
        assert (done.returncode, done.stdout) == (2, "")
        assert "unprivileged user namespaces" in done.stderr and "Start Docker" in done.stderr


@pytest.mark.exhaustive
def test_installed_from_a_git_url_both_commands_work_anywhere(tmp_path):
    source = copy_checkout(tmp_path / "source")
    for words in (["init"], ["add", "--all"], ["commit", "--message=All"]):
        git(source, *words)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv/bin"
    pinned = ("--constraint", ROOT / "requirements.txt", "--no-compile", "--quiet")
    subprocess.run([programs / "pip", "install", *pinned, f"git+{source.as_uri()}"], check=True)
    shutil.rmtree(source)

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    place = {"cwd": tmp_path, "env": env}
    run = json.loads(
        subprocess.check_output([programs / "tbench", "eval", "demo", "--json"], **place)
    )
    assert run["accuracy_all"] == 1
    said = subprocess.check_output(
        [programs / "tbench-validate", "validate", run["run_dir"]], **place
    )
    assert json.loads(said)["status"] == "CONFORMANT"
