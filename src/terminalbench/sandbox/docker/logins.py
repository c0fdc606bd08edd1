"""The registry logins that `docker login` stored, in the form that the daemon takes."""

import asyncio
import base64
import json
import logging
from collections.abc import Mapping

from terminalbench.errors import UsageError
from terminalbench.sandbox.docker.endpoint import config_folder, read_config

log = logging.getLogger(__name__)

_HUB_KEY = "https://index.docker.io/v1/"


async def login_for(image: str, environ: Mapping[str, str]) -> dict[str, str]:
    """`image` is a full name. Only `serveraddress` is set if the user has no login there."""
    registry = image.partition("/")[0]
    server = _HUB_KEY if registry == "docker.io" else registry
    config = read_config(environ)
    login = {"serveraddress": server}
    if helper := (config.get("credHelpers") or {}).get(server) or config.get("credsStore"):
        return login | await _ask_helper(f"docker-credential-{helper}", server, environ)
    for key, entry in (config.get("auths") or {}).items():
        if _host(key) != _host(server):
            continue
        try:
            user, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
        except ValueError:
            raise UsageError(
                f"{config_folder(environ) / 'config.json'}: the login for {key} is damaged. "
                f"Run `docker login {registry}`."
            ) from None
        stored = {name: entry.get(name) for name in ("username", "password", "identitytoken")}
        stored |= {"username": user, "password": password} if user else {}
        return login | {name: value for name, value in stored.items() if value}
    return login


def as_header(value: object) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode()


def _host(key: str) -> str:
    return key.rpartition("://")[2].partition("/")[0]


async def _ask_helper(program: str, server: str, environ: Mapping[str, str]) -> dict[str, str]:
    pipe = asyncio.subprocess.PIPE
    try:
        helper = await asyncio.create_subprocess_exec(
            program, "get", stdin=pipe, stdout=pipe, stderr=pipe, env=environ
        )
    except OSError as error:
        log.warning("Pulling without a login, since %s cannot be run: %s", program, error.strerror)
        return {}
    output, _ = await helper.communicate(server.encode())
    if helper.returncode:  # It has none for this registry.
        return {}
    found = json.loads(output)
    if found["Username"] == "<token>":
        return {"identitytoken": found["Secret"]}
    return {"username": found["Username"], "password": found["Secret"]}
