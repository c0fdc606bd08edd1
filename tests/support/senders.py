"""The sender of model requests on a scripted server, with no trial around it."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

from support.model_server import ModelServer
from terminalbench.models.client import Model
from terminalbench.models.gateway.server import Gateway
from terminalbench.models.model import Reply
from terminalbench.models.settings import resolve_model
from terminalbench.models.usage import Usage

KEY = "made-up-key-0123456789"


class Notes:
    """A recorder with no limits, which keeps what it is told."""

    has_cost_limit = has_waited_enough = False

    def __init__(self):
        self.failures, self.prompts, self.replies, self.translations = [], [], [], set()
        self.charged = Usage()
        self.awaiting_provider, self.note_translation = nullcontext, self.translations.add
        self.check_budget = self.provider_is_alive = self.admit = lambda *_: None

    def excuse(self, since, failure=None, wait=0):
        self.failures += [failure] if failure else []

    def charge(self, usage):
        self.charged += usage

    def cut_off(self, reply):
        self.replies.append(reply)

    def asked(self, prompt):
        self.prompts.append(prompt)
        return lambda reply, cut_off=False: isinstance(reply, Reply) and self.replies.append(reply)

    async def stored_reply(self, request):
        return None


@asynccontextmanager
async def opened(script, protocol, *, name="m", key=KEY, server=None, **params):
    with ModelServer(script, **server or {}) as running:
        params = {"retry_delay": 0} | params
        given = {"protocol": protocol, "base_url": running.url, "api_key": key, "params": params}
        model = Model(resolve_model(name, environ={}, **given))
        try:
            yield model, running
        finally:
            await model.aclose()


@asynccontextmanager
async def served(script, protocol="openai-chat", **options):
    """Gives a sender and its server."""
    async with opened(script, protocol, **options) as (model, server):
        yield await model.sender(Notes()), server


@asynccontextmanager
async def gateway_to(script, protocol="openai-chat", **options):
    """Gives the arguments of an SDK's client, the server and the recorder."""
    async with opened(script, protocol, **options) as (model, server):
        gateway = Gateway(await model.endpoint(), notes := Notes(), online=True)
        loop = asyncio.get_running_loop()
        async with await loop.create_server(gateway.accept, "127.0.0.1", 0) as listening:
            url = f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"
            done = asyncio.Event()
            supervision = asyncio.create_task(gateway.supervise(done.wait()))
            try:
                yield {"base_url": url, "api_key": gateway.token, "max_retries": 0}, server, notes
            finally:
                done.set()
                await asyncio.gather(supervision, return_exceptions=True)
