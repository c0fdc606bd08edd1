"""These functions hold a build's steps and downloads to a network policy."""

from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.tasks.network import PUBLIC, NetworkPolicy


def build_policy(policy: NetworkPolicy) -> NetworkPolicy:
    """A task's own policy begins with its sandbox, so its builds have the internet."""
    return PUBLIC.opening(policy.opened)


def advice(refusals: list[RefusedConnection]) -> str:
    """A line for the message of a build that failed."""
    return f"\n{refusals[0].advice}." if refusals else ""
