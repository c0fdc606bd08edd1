"""This module reads a Harbor `[environment]` table, and the folder that defines its image."""

import math
import re
from collections.abc import Container
from dataclasses import replace

from terminalbench.tasks.fields import Field
from terminalbench.tasks.folder import TaskFolder
from terminalbench.tasks.formats.harbor_mcp import read_mcp_servers
from terminalbench.tasks.network import NO_NETWORK, PUBLIC, NetworkPolicy, normalise_host
from terminalbench.tasks.task import Build, Environment, Feature, Healthcheck, Resources

LOG_FOLDERS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")
MAIN_SERVICE = "main"
FOLDER = "environment"
DOCKERFILE, COMPOSE_FILE = "Dockerfile", "docker-compose.yaml"

_FOLDER_VARIABLE = "CONTEXT_DIR"
_HOST_VALUE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}


def read_environment(
    folder: TaskFolder,
    table: Field,
    directory: str,
    image: str | None,
    *,
    for_agent: bool = False,
    is_checked: bool = True,
) -> Environment:
    """`image` wins over a Dockerfile. An `environment/` that has neither is copied in."""
    overrides = folder.reading.overrides
    network = read_network(table)
    internet = table["allow_internet"].flag()
    environment = Environment(
        image="",
        workdir=_workdir(table["workdir"]),
        command=("sh", "-c", "sleep infinity"),
        env=read_variables(table["env"], apart_from=overrides.env),
        network=network or (NO_NETWORK if internet is False else PUBLIC),
        resources=Resources(
            cpus=table["cpus"].positive(),
            memory_mb=_megabytes(table["memory_mb"], table["memory"]),
            storage_mb=_megabytes(table["storage_mb"], table["storage"]),
        ),
        gpus=table["gpus"].integer() or 0,
        gpu_types=_gpu_types(table),
        scratch=LOG_FOLDERS,
        healthcheck=read_healthcheck(table["healthcheck"]) if is_checked else None,
        start_timeout=table["build_timeout_sec"].positive() or 600,
        mcp_servers=read_mcp_servers(table["mcp_servers"]),
        skills_dir=table["skills_dir"].text() or None,
    )
    environment = overrides.apply(environment, for_agent=for_agent)
    _note_requirements(table)
    table.finish("docker_image")

    dockerfile, compose = f"{directory}/{DOCKERFILE}", f"{directory}/{COMPOSE_FILE}"
    folder.warn_if_misnamed(compose, "docker-compose.yml", "compose.yaml", "compose.yml")
    file = _ComposeOverlay(folder, compose, environment, image) if folder.has(compose) else None
    source: str | Build = image or ""
    if not image and folder.has(dockerfile) and not (file and file.builds):
        source = folder.build(directory, dockerfile)
    environment = replace(environment, image=source)
    if file:
        return file.apply(environment)
    if not source:
        table["docker_image"].problem(f"is not set, and {dockerfile} is missing. Add one of them.")
    elif directory == FOLDER and not folder.has(dockerfile) and (files := folder.tree(directory)):
        return replace(environment, files={".": files})
    return environment


def is_windows(table: Field) -> bool:
    name = table["os"].text() or "linux"
    if name.lower() not in ("linux", "windows"):
        table["os"].expected("linux or windows")
    return name.lower() == "windows"


def read_network(table: Field) -> NetworkPolicy | None:
    mode = table["network_mode"].choice(("public", "no-network", "allowlist"))
    hosts, listed = table["allowed_hosts"], []
    if hosts.texts() and mode != "allowlist":
        hosts.problem('has no effect alone. Set network_mode = "allowlist" beside it.')
    for host in hosts.texts():
        try:
            listed.append(normalise_host(host))
        except ValueError as forms:
            hosts.problem(f"has {host[:100]!r}. Write {forms}.")
    if mode == "allowlist":
        return NetworkPolicy("allowlist", tuple(dict.fromkeys(listed)))
    return None if mode is None else PUBLIC if mode == "public" else NO_NETWORK


def read_variables(
    table: Field, missing: list[str] | None = None, apart_from: Container[str] = ()
) -> dict[str, str]:
    """Read a table of variables, and fill in those that refer to this machine's.

    With `missing`, a variable that is not set is listed there and stops only the solution. Those
    `apart_from` are set by the run, so they need nothing of this machine.
    """
    variables = {}
    for name, field in table.items():
        if not name or "=" in name or "\0" in name:
            field.problem("is not a variable's name. Rename it.")
        value = field.scalar() or ""
        if name in apart_from:
            continue
        if template := _HOST_VALUE.fullmatch(value):
            from_host = field.reading.host_variable(template[1])
            value = (template[2] or "") if from_host is None else from_host
            if from_host is None and template[2] is None:
                field.reading.lacks(template[1], "required" if missing is None else "solution")
                if missing is not None:
                    missing.append(template[1])
        variables[name] = value
    return variables


def read_healthcheck(table: Field) -> Healthcheck | None:
    if not table.present:
        return None

    def seconds(key: str, default: float) -> float:
        return default if (value := table[key].number(minimum=0)) is None else value

    check = Healthcheck(
        argv=("bash", "-c", table["command"].required().text() or ""),
        interval=seconds("interval_sec", 5),
        timeout=table["timeout_sec"].positive() or 30,
        start_period=seconds("start_period_sec", 0),
        start_interval=seconds("start_interval_sec", 5),
        retries=3 if (retries := table["retries"].integer()) is None else max(retries, 1),
    )
    table.finish()
    return check


def _workdir(field: Field) -> str | None:
    path = field.text()
    if path and not re.match(r"/|[A-Za-z]:", path):
        field.expected("an absolute path")
    return path or None


def _megabytes(field: Field, legacy: Field) -> int | None:
    value = field.integer(minimum=1)
    if not legacy.present:
        return value
    size = re.fullmatch(r"(\d{1,12}(?:\.\d*)?) *([GMK])", str(legacy.raw).strip().upper())
    converted = math.floor(float(size[1]) * _MEGABYTES[size[2]]) if size else 0
    if not converted:
        legacy.expected('a size such as "512M" or "2G"')
    elif value not in (None, converted):
        legacy.problem(f"disagrees with {field.name}. Remove one of them.")
    return converted


def _gpu_types(table: Field) -> tuple[str, ...]:
    named = tuple(table["gpu_types"].texts())
    return named if table["gpus"].integer() and "any" not in map(str.lower, named) else ()


def _note_requirements(table: Field) -> None:
    if is_windows(table):
        table["os"].need(Feature.OTHER_OS)
    if table["gpus"].integer() and table.reading.overrides.gpus is None:
        table["gpus"].need(Feature.GPU)
    if table["tpu"].present:
        table["tpu"].need(Feature.TPU)


class _ComposeOverlay:
    """This is the task's Compose file, which Harbor lays over a `main` service of its own."""

    def __init__(self, folder: TaskFolder, path: str, base: Environment, image: str | None) -> None:
        from terminalbench.tasks.compose.file import TRIAL_LOGS, ComposeFile

        cpus, memory = base.resources.cpus, base.resources.memory_mb
        optional = {
            "PREBUILT_IMAGE_NAME": image,
            "CPUS": f"{cpus:g}" if cpus else None,
            "MEMORY": f"{memory}M" if memory else None,
        }
        logs = dict(zip(("AGENT_LOGS", "VERIFIER_LOGS", "ARTIFACTS"), LOG_FOLDERS, strict=True))
        self._log_mounts = {target: TRIAL_LOGS + target for target in LOG_FOLDERS}
        self._variables = {
            **base.env,
            **{name: value for name, value in optional.items() if value},
            **{f"ENV_{name}_PATH": target for name, target in logs.items()},
            **{f"HOST_{name}_PATH": self._log_mounts[target] for name, target in logs.items()},
            "MAIN_IMAGE_NAME": MAIN_SERVICE,
        }
        known = self._variables | {_FOLDER_VARIABLE: str((folder.real / path).parent)}
        self._file = ComposeFile(
            folder,
            path,
            lambda name: known[name] if name in known else folder.reading.host_variable(name),
        )
        self.builds = self._file.top["services"][MAIN_SERVICE]["build"].present

    def apply(self, base: Environment) -> Environment:
        from terminalbench.tasks.compose.environment import apply_compose

        environment = apply_compose(
            self._file, MAIN_SERVICE, base, variables=self._variables, waits_for_health=True
        )
        if not environment.compose:
            return environment
        compose = replace(
            environment.compose,
            folder_variables=(_FOLDER_VARIABLE,),
            default_image=MAIN_SERVICE if environment.image else None,
            log_mounts=self._log_mounts,
        )
        return replace(environment, compose=compose)
