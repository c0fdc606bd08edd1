"""Docker gives these files to every container, and so does the native sandbox."""

from collections.abc import Mapping, Sequence

from terminalbench.tasks.tree import Entry, Link, Tree

_USUAL_HOSTS = (
    ("localhost", "127.0.0.1"),
    ("localhost ip6-localhost ip6-loopback", "::1"),
    *(("ip6-localnet", "fe00::0"), ("ip6-mcastprefix", "ff00::0")),
    *(("ip6-allnodes", "ff02::1"), ("ip6-allrouters", "ff02::2")),
)


def network_files(
    hostname: str, hosts: Sequence[tuple[str, str]], nameservers: Sequence[str]
) -> dict[str, str]:
    """Their texts, by path. Each of `hosts` is a name and an address."""
    return {
        "/etc/hostname": hostname + "\n",
        "/etc/hosts": "".join(f"{at}\t{names}\n" for names, at in (*_USUAL_HOSTS, *hosts)),
        "/etc/resolv.conf": "".join(f"nameserver {server}\n" for server in nameservers),
    }


def system_files(
    hostname: str,
    addresses: Sequence[str],
    extra_hosts: Mapping[str, str],
    nameservers: Sequence[str],
) -> Tree:
    """`addresses` are the container's own, if it has a network."""
    own = ((hostname, address) for address in addresses or ["127.0.1.1"])
    texts = network_files(hostname, [*extra_hosts.items(), *own], nameservers)
    return Tree(
        (
            *(Entry(path[1:], text.encode()) for path, text in texts.items()),
            Entry("etc/mtab", Link("/proc/mounts")),
            Entry(".dockerenv", b"", 0o755),  # Programs look for it to learn where they run.
        )
    )
