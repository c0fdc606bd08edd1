"""Prime's and Harbor's sandboxes have no `exec` that drops rights, so scripts/seal.sh does that."""

from collections.abc import Awaitable, Callable, Sequence

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox import confinement
from terminalbench.sandbox.remote.provider import RequestRefused
from terminalbench.sandbox.users import User, resolve_user

ALLOWED_CAPABILITIES = str(confinement.CAPABILITY_MASK)


def seal_arguments(role: str, ids: Sequence[str], script: str) -> tuple[str, ...]:
    """`ids` are a uid, a gid and groups. Those that are left out are passed empty."""
    return (role, ALLOWED_CAPABILITIES, *[*ids, "", "", ""][:3], script)


class Users:
    """This looks a container's users up, and remembers each. The script takes only numbers."""

    def __init__(self, own: str, passwd: str, group: str) -> None:
        """`own` is the user that the container starts with."""
        try:
            self.own, self.root = (resolve_user(name, passwd, group) for name in (own, "0:0"))
        except LookupError as error:
            raise Fault(Party.TASK, f"The sandbox cannot start: {error}.") from None
        self._known = {own: self.own, "0:0": self.root}

    async def find(self, name: str, read: Callable[[], Awaitable[Sequence[str]]]) -> User:
        """`read` gives /etc/passwd and /etc/group as they are now, since the user may be new."""
        if name not in self._known:
            passwd, group = await read()
            try:
                self._known[name] = resolve_user(name, passwd, group)
            except LookupError as error:
                raise RequestRefused(Party.SANDBOX, str(error), str(error)) from None
        return self._known[name]
