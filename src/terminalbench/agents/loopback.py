"""An agent reaches the gateway on its own loopback, where no proxy could follow it."""

from collections.abc import Mapping


def without_proxy(environ: Mapping[str, str]) -> dict[str, str]:
    """These variables add the loopback to the hosts that `environ` keeps from its proxy."""
    exempt = environ.get("NO_PROXY") or environ.get("no_proxy")
    return dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, [exempt, "127.0.0.1"])))
