"""This module turns `name[:group]` into ids by the sandbox's own account files, as Docker does."""

from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class User:
    """A process in a sandbox runs with these ids and this home folder."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = "/"

    def as_arguments(self) -> tuple[str, str, str]:
        """UID, GID and GROUPS, as scripts/seal.sh takes them."""
        return str(self.uid), str(self.gid), ",".join(map(str, self.groups))


@lru_cache(8)
def resolve_user(wanted: str, passwd: str, group: str) -> User:
    """Raises LookupError for a name that the files lack. Numbers need no entry."""
    user, _, primary = wanted.partition(":")
    user = str(int(user or 0)) if _is_id(user or "0") else user
    accounts = [row for row in _rows(passwd, 6) if _is_id(row[3])]
    groups = _rows(group, 4)
    # A number is always an id, even if some account has it as its name.
    account = next((row for row in accounts if row[2 if _is_id(user) else 0] == user), None)
    if account is None:
        if user in ("root", "0"):
            account = ["root", "", "0", "0", "", "/root"]
        elif _is_id(user):
            account = [user, "", user, "0", "", "/"]
        else:
            raise LookupError(f"there is no user {user!r} in the sandbox's /etc/passwd")
    name, _, uid, gid, _, home = account
    home = home or "/"
    if not primary:
        others = [int(row[2]) for row in groups if name in row[3].split(",")]
        return User(int(uid), int(gid), (int(gid), *others), home)
    gid = primary if _is_id(primary) else next((row[2] for row in groups if row[0] == primary), "")
    if not _is_id(gid):
        raise LookupError(f"there is no group {primary!r} in the sandbox's /etc/group")
    return User(int(uid), int(gid), (int(gid),), home)


def _rows(text: str, width: int) -> list[list[str]]:
    """Fields that a line leaves out are empty."""
    rows = ([*line.strip().split(":"), *[""] * width] for line in text.splitlines())
    return [row[:width] for row in rows if _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 11 and int(text) < 2**31
