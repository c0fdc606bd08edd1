"""The uplink is how this machine itself reaches the internet."""

import glob
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

_SETTINGS = """
    /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf /etc/apt/apt.conf.d/*prox*
    /etc/apt/mirrors/* /etc/apk/repositories /etc/yum.repos.d/*.repo /etc/pip.conf
    /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /etc/conda/.condarc ~/.pip/pip.conf
    ~/.config/pip/pip.conf ~/.config/uv/uv.toml ~/.npmrc ~/.yarnrc ~/.condarc ~/.cargo/config.toml
    ~/.config/go/env ~/.m2/settings.xml ~/.gemrc
"""
_MIRROR_VARIABLE = re.compile(
    r"(?:PIP|UV)_\w*(?:INDEX|INDEX_URL|FIND_LINKS)|NPM_CONFIG_REGISTRY|YARN_REGISTRY|GOPROXY"
    r"|HF_ENDPOINT|CONDA_CHANNELS|CONDA_CHANNEL_ALIAS|RUSTUP_DIST_SERVER",
    re.IGNORECASE,
)
_URL = re.compile(r"""https?://[^\s"'<>,;|]+""")
_COMMENT = re.compile(r"(?m)^\s*(?:#|;|//).*")


@dataclass(frozen=True)
class Uplink:
    """These are the machine's resolver, package mirrors and proxies."""

    resolver: str | None = None
    mirrors: frozenset[tuple[str, int]] = frozenset()
    """The host and port of each."""
    proxies: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By `http`, `https` and `no`, as in the variables `http_proxy` and the like."""

    @classmethod
    def here(cls, environ: Mapping[str, str] = os.environ) -> "Uplink":
        resolver = re.search(r"(?m)^nameserver\s+([\da-fA-F.:]+)\s*$", _text("/etc/resolv.conf"))
        patterns = [*_SETTINGS.split(), glob.escape(environ.get("PIP_CONFIG_FILE", ""))]
        files = [path for pattern in patterns for path in glob.glob(os.path.expanduser(pattern))]
        # A resolver may send pip's default index to a mirror, with no setting that says so.
        if (pip := importlib.util.find_spec("pip")) and pip.origin:
            files.append(str(Path(pip.origin).parent / "_internal/models/index.py"))
        texts = [_COMMENT.sub("", _text(file)) for file in files]
        texts += (value for name, value in environ.items() if _MIRROR_VARIABLE.fullmatch(name))
        mirrors = frozenset(end for url in _URL.findall("\n".join(texts)) for end in _ends(url))
        proxies = {
            kind: value
            for kind in ("http", "https", "no")
            if (value := environ.get(f"{kind}_proxy") or environ.get(f"{kind.upper()}_PROXY"))
        }
        return cls(resolver[1] if resolver else None, mirrors, proxies)

    @property
    def proxy_servers(self) -> set[tuple[str, int]]:
        urls = filter(None, map(self._proxy, ("http", "https")))
        return {(url.hostname or "", url.port or 80) for url in urls}

    def proxy_for(self, host: str, port: int) -> SplitResult | None:
        if not (proxy := self._proxy("http" if port == 80 else "https")):
            return None
        from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

        return None if proxy_bypass_environment(host, self.proxies) else proxy

    def _proxy(self, kind: str) -> SplitResult | None:
        with suppress(KeyError, ValueError):
            given = self.proxies[kind]
            url = urlsplit(given if "://" in given else f"http://{given}")
            if url.scheme == "http" and url.hostname and url.port != 0:
                return url
        return None


def _ends(url: str) -> Iterator[tuple[str, int]]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname:
            yield from (
                (parts.hostname, port) for port in ([parts.port] if parts.port else (80, 443))
            )


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
