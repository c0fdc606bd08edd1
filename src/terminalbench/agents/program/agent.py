"""This runs a program in the sandbox as the agent."""

import re
import tempfile
from dataclasses import replace

from terminalbench.agents.gateway_recorder import GatewayRecorder
from terminalbench.agents.inputs.accepts import Accepts
from terminalbench.agents.logs import keep_log_folder, make_log_folder
from terminalbench.agents.loopback import without_proxy
from terminalbench.agents.program.bundles import LAUNCHERS
from terminalbench.agents.program.definition import (
    CommandParams,
    Definition,
    InputForms,
    ProgramParams,
)
from terminalbench.agents.program.inputs import INSTRUCTION, ProgramInputs, write_inputs
from terminalbench.core.errors import Fault, Party
from terminalbench.core.publish import publish
from terminalbench.models.client import Model
from terminalbench.models.providers import maker_of
from terminalbench.sandbox.commands import BoundedOutput, Result, run
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial

LOG = "agent.log"
SETUP_LOG = "agent-setup.log"

_PLAIN_FORMS = InputForms(mcp_servers="json", skills="folder", history="atif")
_NOT_RUN = (126, 127)
_VERSION_TIMEOUT = 60


class ProgramAgent:
    """This agent is a shell command, given the instruction and the gateway's address."""

    def __init__(
        self, name: str, definition: Definition, params: ProgramParams, model: Model | None
    ) -> None:
        self.name = name
        self.version = definition.install.version if definition.install else "unpinned"
        self._definition, self._params, self._model = definition, params, model
        self._context_limit: int | None = None
        is_plain = isinstance(params, CommandParams)
        self._forms = forms = _PLAIN_FORMS if is_plain else definition.accepts
        self.accepts = Accepts(
            mcp_servers=bool(forms.mcp_servers),
            skills=bool(forms.skills),
            history=bool(forms.history),
            sse=forms.mcp_servers != "codex",
            credentials=forms.mcp_servers != "instruction",
            is_optional=is_plain,
            advice="" if forms.model_fields_set else "A definition lists such under `accepts`.",
        )

    async def set_up(self, trial: Trial) -> None:
        """Has its own clock."""
        sandbox, definition = trial.sandbox, self._definition
        parent, _, home = sandbox.facts.tools.home.rpartition("/")
        await sandbox.upload(Tree((Entry(home, None, 0o777),)), parent or "/")
        await make_log_folder(trial)
        if self._model and "TBENCH_MODEL_CONTEXT" in definition.command:
            self._context_limit = await self._model.served_context()
        if definition.install:
            return
        found = await self._ask_version(trial)
        is_wanted = not (found and self._params.install_strategy == "install_if_missing")
        if definition.install_command and is_wanted:
            await trial.begin_install()
            await self._install(trial, definition.install_command)
            found = await self._ask_version(trial)
        if found:
            trial.trajectory.set_agent_version(found)

    async def run(self, trial: Trial) -> StopReason:
        inputs = await write_inputs(trial, self._forms)
        has_worked = trial.has_acted  # In an earlier step, where it may have broken its settings.
        if self._model is None:
            trial.trajectory.add_user(inputs.instruction)
            result = await self._work(trial, inputs, {})
            started = result.exit_code not in _NOT_RUN or await _has_changed_files(trial)
            return self._ending(trial, result, started=started)

        from terminalbench.models.gateway.server import Gateway

        online = trial.task.agent_network(trial.current).is_public
        recorder = GatewayRecorder(trial, self._params.max_turns)
        gateway = Gateway(await self._model.endpoint(), recorder, online=online)
        port = await trial.sandbox.listen(gateway.accept)
        variables = _model_variables(self._model, f"http://127.0.0.1:{port}", gateway.token)
        variables |= self._model_facts(self._model, online=online)
        with recorder:
            result = await gateway.supervise(
                self._work(trial, inputs, variables), lambda r: r.exit_code != 0
            )
        if reason := recorder.ending_for(gateway.failure, has_failed=result.exit_code != 0):
            return reason
        return self._ending(trial, result, started=gateway.requests > 0 or has_worked)

    def _model_facts(self, model: Model, *, online: bool) -> dict[str, str]:
        """What a program cannot tell from the gateway's address."""
        settings = model.settings
        protocol = self._definition.protocol or settings.protocol
        maker = maker_of(settings.name) if protocol == settings.protocol else None
        return {
            "TBENCH_MODEL_PROTOCOL": protocol,
            "TBENCH_MODEL_MAKER": maker.name if maker else "",
            "TBENCH_MODEL_CONTEXT": str(self._context_limit or ""),
            "TBENCH_ONLINE": "1" if online else "",
        }

    async def _work(self, trial: Trial, inputs: ProgramInputs, variables: dict[str, str]) -> Result:
        command = self._shell(trial, self._definition.command, *self._params.args, env=variables)
        command = replace(command, env={**inputs.variables, **command.env})
        output = BoundedOutput()
        try:
            stdin = inputs.instruction.encode(errors="replace")
            return await trial.run(command, stdin=stdin, output=output, spare_servers=True)
        finally:
            folder = trial.step_directory
            folder.mkdir(parents=True, exist_ok=True)
            publish(folder / LOG, trial.settings.redactor.text(output.text()))
            await keep_log_folder(trial)

    def _ending(self, trial: Trial, result: Result, *, started: bool) -> StopReason:
        if not result.exit_code:
            return StopReason.COMPLETED
        ending = f"exit code {result.exit_code}. {result.output[-1000:]}".strip()
        if not started:  # The model had no part in this, so it is no measure of the model.
            raise Fault(Party.HARNESS, f"{self.name} failed before it began: {ending}")
        trial.trajectory.add_system(f"{self.name} ended with {ending}")
        return StopReason.ERROR

    async def _install(self, trial: Trial, script: str) -> None:
        seconds = self._params.setup_timeout
        result = await run(trial.sandbox, self._shell(trial, script, user="0:0"), timeout=seconds)
        publish(trial.directory / SETUP_LOG, trial.settings.redactor.text(result.output))
        if result.timed_out:
            raise Fault(Party.SANDBOX, f"install_command took over {seconds:g} s (setup_timeout).")
        if result.exit_code:
            offline = " The task has no network." if trial.task.environment.network.is_off else ""
            raise Fault(
                Party.SANDBOX,
                f"install_command ended with exit code {result.exit_code}.{offline} "
                f"{result.output[-1000:]}".strip(),
            )

    async def _ask_version(self, trial: Trial) -> str | None:
        if not (script := self._definition.version_command):
            return None
        command = self._shell(trial, script, user=trial.current.agent.user)
        result = await run(trial.sandbox, command, timeout=_VERSION_TIMEOUT, limit=2**16)
        found = re.search(r"\d+\.\d[\w.+-]{0,50}", result.output)
        return found[0] if found and not result.exit_code else None

    def _shell(
        self,
        trial: Trial,
        script: str,
        *args: str,
        user: str | None = None,
        env: dict[str, str] | None = None,
    ) -> Command:
        facts, given = trial.sandbox.facts, trial.settings.inputs.env
        environ = {**facts.env, **given}
        variables = {
            "TBENCH_AGENT_HOME": facts.tools.home,
            "TBENCH_INSTRUCTION_FILE": f"{facts.tools.home}/{INSTRUCTION}",
        }
        if facts.bundle:
            path = f"{facts.bundle}/{LAUNCHERS}:{environ['PATH']}"
            variables |= {"TBENCH_AGENT_DIR": facts.bundle, "PATH": path}
        if env:
            variables |= env | without_proxy(environ)
        argv = facts.tools.program("bash", "-c", script, self.name, *args)
        defined = {name: value for name, value in self._definition.env.items() if name not in given}
        return Command(argv, user=user, env={**given, **variables, **defined})


async def _has_changed_files(trial: Trial) -> bool:
    with tempfile.TemporaryFile(dir=trial.directory) as archive:
        return bool((await trial.sandbox.changes(archive, 0)).files)


def _model_variables(model: Model, url: str, token: str) -> dict[str, str]:
    return {
        "TBENCH_MODEL": model.settings.name,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), token),
    }
