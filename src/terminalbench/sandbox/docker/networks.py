"""Each trial that has several services gets small networks of its own.

On a shared bridge only the daemon's firewall rules could keep trials apart, and it may have none.
The daemon's own address pools would run out after 30 networks.
"""

import asyncio
import ipaddress
import logging
import random
import re
from collections.abc import Mapping
from typing import Any

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.sandbox.docker.engine import Engine, EngineError

log = logging.getLogger(__name__)

POOL_VARIABLE = "TBENCH_DOCKER_SUBNETS"
_POOL = "10.213.0.0/16"
_PREFIX = 27
_TRIES = 64
_TAKEN = re.compile(r"overlap|already (?:used|being used|in use)|conflicts with", re.IGNORECASE)


class Networks:
    """This class creates networks on free subnets of our pool."""

    def __init__(self, engine: Engine, environ: Mapping[str, str]) -> None:
        self._engine = engine
        given = environ.get(POOL_VARIABLE) or _POOL
        try:
            self._pool = ipaddress.IPv4Network(given.strip())
            self._count = self._pool.num_addresses >> (32 - _PREFIX)
        except ValueError:
            self._count = 0
        if not self._count:
            raise UsageError(
                f"{POOL_VARIABLE}={given}: give an IPv4 range of /{_PREFIX} or more, as {_POOL} is."
            )

    async def create(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `config` with its subnet. One that fixes its own waits until that is free."""
        if config.get("IPAM", {}).get("Config"):
            config = _with_gateways(config)
            if not await self._try(config):
                log.info("Waiting for another trial to free the subnet that the task fixes")
                for _ in range(3600):
                    await asyncio.sleep(1)
                    if await self._try(config):
                        break
                else:
                    raise Fault(Party.SANDBOX, f"The task's subnet stays in use: {config['IPAM']}")
            return dict(config)
        for number in random.sample(range(self._count), min(self._count, _TRIES)):
            subnet = f"{self._pool[number << (32 - _PREFIX)]}/{_PREFIX}"
            pools = {"Driver": "default", "Config": [{"Subnet": subnet}]}
            placed = _with_gateways({**config, "IPAM": pools})
            if await self._try(placed):
                return placed
        raise Fault(
            Party.SANDBOX,
            f"No subnet of {self._pool} is free. Set {POOL_VARIABLE} to another range.",
        )

    async def _try(self, config: Mapping[str, Any]) -> bool:
        # The daemon's machine gets no address there, so it is no way out. Our router is.
        closed = {"inhibit_ipv4": "true", "enable_ip_masquerade": "false"}
        options = {f"com.docker.network.bridge.{name}": value for name, value in closed.items()}
        if config["Driver"] == "bridge":
            config = {**config, "Options": {**config["Options"], **options}}
        try:
            await uninterrupted(self._engine.call("POST", "networks/create", config))
        except EngineError as error:
            if _TAKEN.search(error.said):
                return False
            raise
        return True


def _with_gateways(config: Mapping[str, Any]) -> dict[str, Any]:
    """A newer daemon chooses none for a network where it has no address."""
    pools = [
        {"Gateway": str(ipaddress.ip_network(pool["Subnet"], strict=False)[1]), **pool}
        for pool in config["IPAM"]["Config"]
    ]
    return {**config, "IPAM": {**config["IPAM"], "Config": pools}}
