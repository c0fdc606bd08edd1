"""This is the client's side of each protocol: it writes a request, and reads the reply.

The SDKs take most of a short run's CPU to import, walk every message on every call, and accept a
reply of any shape. So bodies are built and checked here.
"""

from collections.abc import Mapping

from terminalbench.models.providers import ApiProtocol
from terminalbench.models.wire import chat, messages, responses
from terminalbench.models.wire.dialect import Dialect

DIALECTS: Mapping[ApiProtocol, Dialect] = {
    "openai-chat": chat.DIALECT,
    "openai-responses": responses.DIALECT,
    "anthropic": messages.DIALECT,
}
