"""A real Ray cluster of two nodes, in a network namespace of its own.

Each node has its own cache and processes, and cannot see the folder that is named as hidden.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support.cli import wait_until
from support.images import cache_without_images
from support.programs import missing, require

HEAD, OTHER = "10.99.0.1", "10.99.0.2"
ENVIRON = {
    "RAY_ADDRESS": f"{HEAD}:6379",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "made-up-ray-token",
    # So that a killed or frozen node is missed within seconds.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "200",
    "RAY_health_check_timeout_ms": "1500",
    "RAY_health_check_failure_threshold": "3",
    # Otherwise each node starts a process for each CPU, which nothing here would use.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_NETWORK = f"""ip link set lo up; ip address add {HEAD}/32 dev lo; ip address add {OTHER}/32 dev lo
ip route add default dev lo src {HEAD}; echo; read _"""
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
_CLONE_NEWNET = 0x40000000
_WATCH = """
import json, logging, ray, sys
ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
for _ in sys.stdin:
    groups = ray.util.placement_group_table().values()
    pending = [one["bundles"][0] for one in groups if one["state"] == "PENDING"]
    free, total = ray.available_resources(), ray.cluster_resources()
    used = {name: total.get(name, 0) - free.get(name, 0) for name in ("CPU", "memory", "GPU")}
    print(json.dumps({"used": used, "pending": pending}), flush=True)
"""


class Cluster:
    """`gpus` has the variables that give the second node two."""

    def __init__(self, stack, hidden, gpus):
        self._stack, self.hidden, self._gpus = stack, hidden, gpus
        # Short, because the paths of Ray's sockets must fit 108 bytes.
        self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        holder = subprocess.Popen([require("unshare"), "--net", "sh", "-ec", _NETWORK], **_PIPES)
        assert stack.enter_context(holder).stdout.readline()
        self._network = f"/proc/{holder.pid}/ns/net"
        self.enter = [require("nsenter"), f"--net={self._network}"]
        """Put before a command, it runs that in the cluster's network."""
        plain = ("--include-dashboard=false", "--disable-usage-stats")
        place = (f"--node-ip-address={HEAD}", f"--temp-dir={self._home}/ray")
        self.head = self._node("head", "--head", *place, *plain)
        self.other = self._watcher = None
        """Killing it kills every process of the second node."""
        self.restore()

    def restore(self):
        """Start the second node, unless it runs."""
        if self.other is None or self.other.poll() is not None:
            joining = (f"--address={HEAD}:6379", f"--node-ip-address={OTHER}")
            gpus = f"--num-gpus={2 if self._gpus else 0}"
            self.other = self._node("other", *joining, gpus, more=self._gpus)

    def processes(self, title, *nodes):
        """Those whose command line has `title`, on these nodes or on both."""
        found = []
        for node in nodes or (self.head, self.other):
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found += [process] if title in "".join(process.cmdline()[:1]) else []
        return found

    def accounts(self):
        """What another user of Ray sees as `used`, and as `pending` for the autoscaler."""
        if self._watcher is None:
            argv = [*self.enter, sys.executable, "-c", _WATCH]
            self._watcher = subprocess.Popen(argv, env=os.environ | ENVIRON, text=True, **_PIPES)
            self._stack.enter_context(self._watcher)
        print(file=self._watcher.stdin, flush=True)
        return json.loads(next(line for line in self._watcher.stdout if line[0] == "{"))

    def join(self):
        """This thread moves to the cluster's network, with all that it starts from now on."""
        with open(self._network) as network:
            assert not ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET)

    @contextmanager
    def serving(self, server):
        """The server listens in the cluster's network."""

        def start():
            self.join()
            return stack.enter_context(server)

        with ExitStack() as stack:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(start).result()
            yield server

    def _node(self, name, *options, more=None):
        argv = [*self.enter, "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-ec"]
        argv += ['mount -t tmpfs tmpfs "$0"; "$@"', self.hidden]
        argv += [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=2"]
        argv += [f"--object-store-memory={2**28}", f"--memory={2**32}", *options]
        if not (cache := self._home / name).exists():
            cache_without_images(cache)
        (scratch := self._home / "tmp").mkdir(exist_ok=True)  # A killed worker leaves its own.
        own = {"TBENCH_CACHE_DIR": str(cache), "TMPDIR": str(scratch)}
        env, log = os.environ | ENVIRON | own | (more or {}), self._home / f"{name}.log"
        with log.open("w") as said:
            process = subprocess.Popen(argv, env=env, stdout=said, stderr=said, cwd=self._home)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        wait_until(lambda: "--block" in log.read_text() or process.poll())
        assert not process.poll(), log.read_text()
        return process


@contextmanager
def cluster(hidden, gpus=None):
    if os.geteuid():
        missing("a network namespace for Ray needs root")
    with ExitStack() as stack:
        yield Cluster(stack, hidden, gpus)
