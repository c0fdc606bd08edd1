"""These functions hold a build's steps and downloads to a network policy."""

import re
from urllib.parse import urlsplit

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.tasks.network import PUBLIC, NetworkPolicy

_ADD = re.compile(r"(?im)^\s*(?:ONBUILD\s+)?ADD\s(?:.*\\\n)*.*")
_URL = re.compile(r"""(?i)\b(?:https?|git)://[^\s"']+""")


def build_policy(policy: NetworkPolicy) -> NetworkPolicy:
    """A task's own policy begins with its sandbox, so its builds have the internet."""
    return PUBLIC.opening(policy.opened)


def advice(refusals: list[RefusedConnection]) -> str:
    """A line for the message of a build that failed."""
    return f"\n{refusals[0].advice}." if refusals else ""


async def refuse_closed_downloads(dockerfile: str, args: list[str], policy: NetworkPolicy) -> None:
    """The builder itself fetches the URL of an ADD, from outside the build's network."""
    text = "\n".join(_ADD.findall(dockerfile))
    if not (urls := _URL.findall("\n".join([dockerfile, *args]) if "$" in text else text)):
        return
    from terminalbench.sandbox.network.admission import Admission
    from terminalbench.sandbox.network.uplink import Uplink

    admission = Admission(Uplink.here(), policy)
    for url in urls:
        try:
            parts = urlsplit(url)
            host = parts.hostname or ""
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            continue
        if not await admission.route_by_name(host, port):
            raise Fault(Party.TASK, f"The image could not be built:{advice([*admission.refusals])}")
