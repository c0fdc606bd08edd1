"""This module finds the daemon that the user means, as the `docker` command does."""

import hashlib
import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError

NO_DAEMON_FIX = (
    "Start Docker (or `podman system service`), or name a daemon with DOCKER_HOST or "
    "`docker context use`."
)


@dataclass(frozen=True)
class DaemonEndpoint:
    """A daemon is reached at this address, with these TLS settings."""

    url: str
    tls: ssl.SSLContext | None = None
    context: str | None = None

    def __str__(self) -> str:
        return self.url + (f" (context {self.context})" if self.context else "")


def config_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("DOCKER_CONFIG") or _home(environ) / ".docker")


def read_config(environ: Mapping[str, str]) -> dict[str, Any]:
    return _read_json(config_folder(environ) / "config.json") or {}


def proxy_variables(endpoint: DaemonEndpoint, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that `docker run` and Compose give a container, from the user's config.json."""
    proxies = read_config(environ).get("proxies") or {}
    chosen = proxies.get(endpoint.url, proxies.get("default")) or {}
    return {
        spell(f"{kind}_proxy"): str(chosen[f"{kind}Proxy"])
        for kind in ("http", "https", "ftp", "all", "no")
        for spell in (str.upper, str.lower)
        if chosen.get(f"{kind}Proxy")
    }


def find_endpoint(environ: Mapping[str, str]) -> DaemonEndpoint:
    if url := environ.get("DOCKER_HOST"):
        url = url if "://" in url else f"tcp://{url}"
        verify = bool(environ.get("DOCKER_TLS_VERIFY"))
        if not url.startswith("tcp://") or not (verify or environ.get("DOCKER_TLS")):
            return DaemonEndpoint(url)
        folder = Path(environ.get("DOCKER_CERT_PATH") or config_folder(environ))
        return DaemonEndpoint(url, _tls(folder, verify))
    context = environ.get("DOCKER_CONTEXT") or read_config(environ).get("currentContext")
    if context and context != "default":
        return _from_context(context, config_folder(environ) / "contexts")
    runtime = environ.get("XDG_RUNTIME_DIR", "/run")
    usual = [
        Path("/var/run/docker.sock"),
        _home(environ) / ".docker/run/docker.sock",
        Path(runtime, "docker.sock"),
        Path(runtime, "podman/podman.sock"),
    ]
    for path in usual:
        try:
            if path.is_socket():
                return DaemonEndpoint(f"unix://{path}")
        except PermissionError:
            continue
    raise UsageError(f"No Docker daemon was found. {NO_DAEMON_FIX}")


def _from_context(name: str, contexts: Path) -> DaemonEndpoint:
    key = hashlib.sha256(name.encode()).hexdigest()
    described = _read_json(contexts / "meta" / key / "meta.json") or {}
    endpoint = described.get("Endpoints", {}).get("docker", {})
    if not endpoint.get("Host"):
        raise UsageError(
            f"The Docker context {name!r} is not in {contexts}. Pick one from `docker context ls`."
        )
    folder, verify = contexts / "tls" / key / "docker", not endpoint.get("SkipTLSVerify")
    secure = endpoint["Host"].startswith("tcp://") and (folder.exists() or not verify)
    return DaemonEndpoint(endpoint["Host"], _tls(folder, verify) if secure else None, name)


def _tls(folder: Path, verify: bool) -> ssl.SSLContext:
    authority, certificate = folder / "ca.pem", folder / "cert.pem"
    try:
        tls = ssl.create_default_context(cafile=authority if authority.exists() else None)
        if certificate.exists():
            tls.load_cert_chain(certificate, folder / "key.pem")
    except OSError as error:
        raise UsageError(
            f"{folder}: the certificates for Docker cannot be used ({error}). "
            "It needs ca.pem, cert.pem and key.pem."
        ) from None
    # Certificates made as Docker's manual says lack fields that only Python 3.13 insists on.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(path.read_bytes().strip() or b"{}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: cannot be read ({error}). Repair or remove it.") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path}: is not a JSON object. Repair or remove it.")
    return document
