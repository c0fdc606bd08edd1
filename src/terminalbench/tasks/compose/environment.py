"""This module translates a Compose file into an `Environment`.

Each setting that an environment cannot describe becomes a `Requirement`.
"""

import posixpath
from collections.abc import Mapping
from dataclasses import replace

from terminalbench.tasks.compose.file import ComposeFile
from terminalbench.tasks.compose.host_access import host_access
from terminalbench.tasks.compose.project import TOP_LEVEL, translate_project
from terminalbench.tasks.compose.service import ServiceTranslation, other_settings
from terminalbench.tasks.fields import Field
from terminalbench.tasks.task import Compose, Environment, Feature


def apply_compose(
    file: ComposeFile,
    service: str,
    base: Environment,
    *,
    variables: Mapping[str, str],
    waits_for_health: bool,
) -> Environment:
    """Lay the file's `service` over `base`, whose `image` is empty if it has none to offer."""
    reaching = host_access(file)
    for field in reaching:
        is_network = field.name.endswith(".network_mode") or field.name.startswith("networks.")
        field.need(Feature.HOST_NETWORK if is_network else Feature.HOST_ACCESS)
    if (pid := file.top["services"][service]["pid"]).text() not in (None, "", "private"):
        pid.need(Feature.SHARED_PROCESSES)
    translation = ServiceTranslation(file, file.top["services"][service])
    environment = translation.alone(base, waits_for_health)
    untranslated = translation.untranslated + _beyond_one_service(file, service)
    # Outside a project, the agent would get a copy that it can change.
    untranslated = untranslated or translation.read_only
    for field in untranslated or reaching:
        names = (
            list(field.raw) if field.name == "services" and isinstance(field.raw, dict) else None
        )
        field.need(Feature.COMPOSE, names)
    if not untranslated and not reaching:
        return environment
    top = file.directory or "."
    if not all(f"{path}/".startswith(f"{top}/") for path in file.reached):
        top = "."
    for section in ("secrets", "configs"):
        for _, resource in file.top[section].items():
            if (name := resource["environment"].text()) and file.lookup(name) is None:
                file.lacks(name, "required")
            elif name:
                variables = {name: file.lookup(name) or "", **variables}
    files = file.folder.tree(top)
    services, obstacles = (
        ((), ()) if reaching else translate_project(file, service, base, waits_for_health)
    )
    project = Compose(
        files,
        posixpath.relpath(file.path, top),
        service,
        {**file.folder.reading.from_host, **variables},
        origin=file.folder.real / top,
        services=services,
        untranslated=obstacles,
    )
    network = environment.network
    if network != base.network:  # By `network_mode: none`.
        network = replace(network, of_other_services=base.network)
    return replace(environment, compose=project, network=network)


def _beyond_one_service(file: ComposeFile, agent_service: str) -> list[Field]:
    services = file.top["services"]
    found = other_settings(file.top, *TOP_LEVEL)
    if any(name != agent_service for name, _ in services.items()):
        found.append(services)
    for _, service in services.items():
        for gpus in (service["gpus"], service["deploy"]["resources"]["reservations"]["devices"]):
            if gpus.raw:
                gpus.need(Feature.GPU)
    for _, network in file.top["networks"].items():
        found += other_settings(network, "driver", "labels", "attachable")
    return found
