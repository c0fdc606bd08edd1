"""A small network for each trial.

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

from terminalbench.aio import uninterrupted
from terminalbench.errors import Fault, Party, UsageError
from terminalbench.sandbox.docker.engine import Engine, EngineError

log = logging.getLogger(__name__)

POOL_VARIABLE = "TBENCH_DOCKER_SUBNETS"
_POOL = "10.213.0.0/16"
_PREFIX = 27
_TRIES = 64
_TAKEN = re.compile(r"overlap|already (?:used|being used|in use)|conflicts with", re.IGNORECASE)


class Networks:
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
            placed = {**config, "IPAM": {"Driver": "default", "Config": [{"Subnet": subnet}]}}
            if await self._try(placed):
                return placed
        raise Fault(
            Party.SANDBOX,
            f"No subnet of {self._pool} is free. Set {POOL_VARIABLE} to another range.",
        )

    async def set_internal(self, config: Mapping[str, Any], internal: bool) -> None:
        """Make the network anew, closed or open. Its containers keep their names and addresses."""
        engine, path = self._engine, f"networks/{config['Name']}"
        members = {}
        filters = {"network": [config["Name"]]}
        for listed in await engine.call("GET", "containers/json", all=True, filters=filters):
            container = await engine.call("GET", f"containers/{listed['Id']}/json")
            place = container["NetworkSettings"]["Networks"][config["Name"]]
            members[listed["Id"]] = {
                "Aliases": place["Aliases"],
                "Links": place["Links"],
                "IPAMConfig": place["IPAMConfig"] or {"IPv4Address": place["IPAddress"]},
            }
            await engine.call("POST", f"{path}/disconnect", {"Container": listed["Id"]})
        await engine.remove(path)
        await self.create({**config, "Internal": internal})
        for member, place in members.items():
            joining = {"Container": member, "EndpointConfig": place}
            await engine.call("POST", f"{path}/connect", joining)

    async def _try(self, config: Mapping[str, Any]) -> bool:
        if config.get("Internal") and not self._engine.is_podman:
            # Otherwise the daemon's machine has an address there, and its servers can be reached.
            closed = {"com.docker.network.bridge.inhibit_ipv4": "true"}
            config = {**config, "Options": {**config["Options"], **closed}}
        try:
            await uninterrupted(self._engine.call("POST", "networks/create", config))
        except EngineError as error:
            if _TAKEN.search(error.said):
                return False
            raise
        return True
