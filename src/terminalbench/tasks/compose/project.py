"""This module translates a whole Compose project, for a back end that has no Compose.

A setting that it does not know is named, and leaves the project to Compose itself.
"""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import get_args

from terminalbench.core.errors import UsageError
from terminalbench.tasks.compose.file import ComposeFile, read_size
from terminalbench.tasks.compose.networks import ProjectNetworks
from terminalbench.tasks.compose.service import ServiceTranslation, other_settings
from terminalbench.tasks.compose.volumes import Volumes
from terminalbench.tasks.fields import Field, quote
from terminalbench.tasks.task import Build, Environment, Healthcheck, Service, StartCondition

TOP_LEVEL = ("version", "name", "services", "volumes", "networks", "secrets", "configs")
MAX_SERVICES = 64

_APPLIED = ("depends_on", "links", "profiles", "secrets", "configs", "shm_size")
_ALWAYS = ("always", "unless-stopped", "any")


def translate_project(
    file: ComposeFile, agent: str, base: Environment, waits_for_health: bool
) -> tuple[tuple[Service, ...], tuple[str, ...]]:
    """The services in their order of starting, or else the settings that are in the way."""
    # Compose may accept what we cannot read, so no problem here is the task's.
    file = file.read_again()
    project = _Project(file, agent, base)
    try:
        services = project.services(waits_for_health)
        file.folder.reading.check()
    except UsageError as error:
        return (), tuple(str(error).splitlines())
    names = (f"{one.file.name}: {one.name} = {quote(one.raw)}" for one in project.untranslated)
    return ((), tuple(dict.fromkeys(names))) if project.untranslated else (services, ())


class _Project:
    """This translates each service that `docker compose up` would start."""

    def __init__(self, file: ComposeFile, agent: str, base: Environment) -> None:
        self._file, self._agent, self._base = file, agent, base
        listed = file.top["services"]
        # No profile is ever turned on.
        self._fields = {agent: listed[agent]} | {
            name: field for name, field in listed.items() if not field["profiles"].raw
        }
        self.untranslated = other_settings(file.top, *TOP_LEVEL)

    def services(self, waits_for_health: bool) -> tuple[Service, ...]:
        listed = self._file.top["services"]
        if len(self._fields) > MAX_SERVICES:
            raise listed.error(f"has more than the limit of {MAX_SERVICES}.")
        networks = ProjectNetworks(self._file.top["networks"], self._fields, self.untranslated)
        volumes = Volumes(self._file, self._fields.values(), self.untranslated)
        found = {
            name: replace(
                self._service(name, field),
                volumes=volumes.of(field),
                attachments=networks.of(name),
                network_of=networks.owner(name),
            )
            for name, field in self._fields.items()
        }
        conditions = [service.waits_for.get(self._agent) for service in found.values()]
        if not waits_for_health and "service_healthy" not in conditions:
            unchecked = replace(found[self._agent].environment, healthcheck=Healthcheck(()))
            found[self._agent] = replace(found[self._agent], environment=unchecked)
        try:
            order = TopologicalSorter({name: found[name].waits_for for name in found})
            return tuple(self._on_built_image(found[name], found) for name in order.static_order())
        except CycleError as error:
            raise listed.error(f"wait for each other: {', '.join(error.args[1])}.") from None

    def _service(self, name: str, field: Field) -> Service:
        translation = ServiceTranslation(self._file, field)
        base = self._base if name == self._agent else Environment("")
        environment = translation.container(base, *_APPLIED)
        if size := read_size(field["shm_size"]):
            tmpfs = {"/dev/shm": (f"size={size}",), **environment.tmpfs}
            environment = replace(environment, tmpfs=tmpfs)
        self.untranslated += translation.untranslated
        policy = field["deploy"]["restart_policy"]
        restart, _, tries = (field["restart"].scalar() or "no").partition(":")
        if policy.present:
            restart = policy["condition"].text() or "any"
        return Service(
            name,
            replace(environment, healthcheck=translation.healthcheck()),
            waits_for=self._dependencies(field),
            restart="always"
            if restart in _ALWAYS
            else "on-failure"
            if restart == "on-failure"
            else "no",
            max_restarts=int(tries) if tries.isdecimal() else policy["max_attempts"].integer(),
            has_input=bool(field["stdin_open"].flag() or field["tty"].flag()),
        )

    def _dependencies(self, service: Field) -> dict[str, StartCondition]:
        listed = service["depends_on"]
        started = [link.partition(":")[0] for link in service["links"].texts()]
        started += listed.texts() if isinstance(listed.raw, list) else ()
        found: dict[str, StartCondition] = dict.fromkeys(started, "service_started")
        for name, how in [] if isinstance(listed.raw, list) else listed.items():
            self.untranslated += other_settings(how, "condition", "restart", "required")
            if how["required"].flag() is False:
                self.untranslated.append(how["required"])
            found[name] = how["condition"].choice(get_args(StartCondition)) or "service_started"
        if missing := [name for name in found if name not in self._fields]:
            raise service.error(f"waits for {missing[0]!r}, which is not started. Remove that.")
        if found.get(self._agent) == "service_completed_successfully":
            self.untranslated.append(listed)
        return found

    def _on_built_image(self, service: Service, all_services: dict[str, Service]) -> Service:
        """A service may name the image that another one builds."""
        built = {self._agent: self._base.image} if self._base.image else {}
        for name, other in all_services.items():
            tag = self._fields[name]["image"].text()
            if tag and isinstance(other.environment.image, Build):
                built[tag.removesuffix(":latest")] = other.environment.image
        image = service.environment.image
        if isinstance(image, Build):
            return service
        image = built.get(image.removesuffix(":latest"), image)
        return replace(service, environment=replace(service.environment, image=image))
