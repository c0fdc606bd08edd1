"""This module names each setting by which a Compose project reaches out of its containers."""

import posixpath
from collections.abc import Iterator

from terminalbench.tasks.compose.file import (
    ComposeFile,
    is_remote,
    is_trial_logs,
    read_mount,
    short_or,
)
from terminalbench.tasks.fields import Field

_MAX_FILES = 64
_ALWAYS = (
    "cap_add",
    "cgroup_parent",
    "credential_spec",
    "device_cgroup_rules",
    "devices",
    "external_links",
    "provider",
    "runtime",
    "volume_driver",
)
_NAMESPACES = ("pid", "ipc", "uts", "userns_mode", "cgroup")
_OWN_NAMESPACES = ("", "none", "private", "shareable")
_OWN_NETWORKS = ("", "none", "bridge", "default")


def host_access(file: ComposeFile) -> list[Field]:
    """The settings that reach the host, in `file` and in every file that it extends or includes."""
    found: list[Field] = []
    files = [file]
    for current in files:
        if len(files) > _MAX_FILES:
            raise file.top.error(
                f"extends or includes more than the limit of {_MAX_FILES} files, "
                "or includes itself. Merge them."
            )
        for _, service in current.top["services"].items():
            found += _service(current, service)
        found += _resources(current)
        found += _other_files(current, files)
        file.reached |= current.reached
    return found


def _service(file: ComposeFile, service: Field) -> Iterator[Field]:
    yield from (service[key] for key in _ALWAYS if service[key].raw)
    yield from (service[key] for key in ("privileged", "use_api_socket") if service[key].flag())
    for key, own in [("network_mode", _OWN_NETWORKS), *((k, _OWN_NAMESPACES) for k in _NAMESPACES)]:
        mode = service[key].text() or ""
        if mode not in own and not mode.startswith("service:"):
            yield service[key]
    for option in service["security_opt"].elements():
        if not (option.text() or "").startswith("no-new-privileges"):
            yield option
    for source in service["volumes_from"].elements():
        if (source.text() or "").startswith("container:"):
            yield source
    for hook in [*service["post_start"].elements(), *service["pre_stop"].elements()]:
        if hook["privileged"].flag():
            yield hook["privileged"]
    if service["logging"]["driver"].text() not in (None, "json-file", "local", "none"):
        yield service["logging"]["driver"]
    hosts = service["extra_hosts"]
    entries = hosts.elements() if isinstance(hosts.raw, list) else [v for _, v in hosts.items()]
    for entry in entries:
        if any("host-gateway" in (address.text() or "") for address in entry.one_or_more()):
            yield entry
    for volume in service["volumes"].elements():
        mount = read_mount(volume)
        if mount.kind == "bind":
            path = mount.source or "."
            if not is_trial_logs(path) and file.locate(path) is None:
                yield volume
        elif mount.kind not in ("volume", "tmpfs", "image"):
            yield volume
    for entry in [*service["env_file"].one_or_more(), *service["label_file"].one_or_more()]:
        yield from _outside(file, short_or(entry, "path"))
    yield from _build(file, service["build"])


def _build(file: ComposeFile, build: Field) -> Iterator[Field]:
    context = short_or(build, "context")
    directory = context.text() or "."
    if not is_remote(directory):
        yield from _outside(file, context)
    if not isinstance(build.raw, dict):
        return
    dockerfile = build["dockerfile"].text() or "Dockerfile"
    local = not is_remote(directory) and file.locate(directory) is not None
    if local and file.locate(posixpath.join(directory, dockerfile)) is None:
        yield build["dockerfile"]
    yield from (build[key] for key in ("ssh", "entitlements", "cache_to") if build[key].raw)
    if build["privileged"].flag():
        yield build["privileged"]
    if (build["network"].text() or "") not in _OWN_NETWORKS:
        yield build["network"]
    yield from (c for c in build["cache_from"].elements() if "type=local" in (c.text() or ""))
    for source in file.assignments(build["additional_contexts"]).values():
        source = source.removeprefix("oci-layout://")
        if not is_remote(source) and file.locate(source) is None:
            yield build["additional_contexts"]


def _resources(file: ComposeFile) -> Iterator[Field]:
    """A resource with a `name` of its own, like an external one, may already exist on the host."""
    for section in ("volumes", "networks", "secrets", "configs"):
        for _, resource in file.top[section].items():
            external = resource["external"]
            if isinstance(external.raw, dict) or external.flag():
                yield external
            if section in ("secrets", "configs"):
                yield from _outside(file, resource["file"])
                continue
            yield from (resource[key] for key in ("name", "driver_opts") if resource[key].raw)
            if resource["enable_ipv6"].flag():  # The daemon's machine has an address there.
                yield resource["enable_ipv6"]
            if resource["driver"].text() not in (None, "local", "bridge"):
                yield resource["driver"]


def _other_files(file: ComposeFile, files: list[ComposeFile]) -> Iterator[Field]:
    """Adds those inside the task to `files`, and yields the others."""
    for _, service in file.top["services"].items():
        extends = service["extends"]
        if isinstance(extends.raw, dict) and (name := extends["file"].text()):
            if is_remote(name) or (path := file.locate(name)) is None:
                yield extends["file"]
                continue
            # An extended file sees the variables of the file that extends it, and no others.
            directory = _parent(file, name)
            if (path, directory) not in [(known.path, known.directory) for known in files]:
                files.append(ComposeFile(file.folder, path, file.lookup, directory, dotenv=False))
    for include in file.top["include"].elements():
        paths = short_or(include, "path").one_or_more()
        names = [path.text() or "" for path in paths]
        directory = _parent(file, names[0]) if names else ""
        env_files: list[Field] = []
        if isinstance(include.raw, dict):
            env_files = include["env_file"].one_or_more()
            if chosen := include["project_directory"].text():
                directory = posixpath.normpath(posixpath.join(file.directory, chosen))
        located = [file.locate(field.text() or "") for field in [*paths, *env_files]]
        inside = [path for path in located if path is not None]
        if None in located or any(map(is_remote, names)) or file.folder.within(directory) is None:
            yield include
            continue
        for path in inside[: len(paths)]:
            dotenv = inside[len(paths) :] or True
            files.append(ComposeFile(file.folder, path, file.lookup, directory, dotenv=dotenv))


def _parent(file: ComposeFile, name: str) -> str:
    return posixpath.dirname(posixpath.normpath(posixpath.join(file.directory, name)))


def _outside(file: ComposeFile, field: Field) -> Iterator[Field]:
    if (path := field.text()) and file.locate(path) is None:
        yield field
