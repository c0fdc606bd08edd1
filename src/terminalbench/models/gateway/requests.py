"""This decides what an agent may ask for. Nothing in a request can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from terminalbench.core.json_type import Json
from terminalbench.models.gateway.translation import type_of
from terminalbench.models.providers import ApiProtocol


@dataclass(frozen=True)
class ApiRoute:
    """This says what a request to one path is, and how it is counted."""

    protocol: ApiProtocol
    is_turn: bool = True
    is_billed: bool = True
    is_online: bool = False


ROUTES: Mapping[str, ApiRoute] = {
    "/chat/completions": ApiRoute("openai-chat"),
    "/responses": ApiRoute("openai-responses"),
    "/responses/compact": ApiRoute("openai-responses", is_turn=False),
    "/responses/input_tokens": ApiRoute("openai-responses", is_turn=False, is_billed=False),
    # Codex's own search of the web.
    "/alpha/search": ApiRoute("openai-responses", is_turn=False, is_billed=False, is_online=True),
    "/messages": ApiRoute("anthropic"),
    "/messages/count_tokens": ApiRoute("anthropic", is_turn=False, is_billed=False),
}
"""By the path after `/v1`."""

# Only these go on: proxies obey headers that name another host, to which they would send the key.
_HEADERS = (
    *("accept", "user-agent", "anthropic-version", "anthropic-beta", "openai-beta", "originator"),
    *("session-id", "session_id", "thread-id", "x-app", "x-client-request-id", "version"),
    *("x-openai-subagent", "x-openai-internal-codex-responses-lite"),
)
_HEADER_FAMILIES = ("x-codex-", "x-claude-code-", "x-stainless-")
# They choose another model or host, or have the work done where we would not see its cost.
_DROPPED = (
    *("models", "fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "route"),
    *("api_base", "base_url", "api_key", "user_config", "extra_body", "extra_headers"),
    "background",
)
# They call another model, at a price that we would not count.
_DROPPED_TOOLS = ("advisor", "image_generation")
# The provider would reach the network on the agent's behalf.
_ONLINE_KEYS = ("web_search_options", "mcp_servers", "plugins")
_ONLINE_TOOLS = ("web_search", "web_fetch", "mcp", "x_search", "code_interpreter")
_NESTED = ("tools", "messages", "input", "system", "content", "output", "source", "tool_changes")


def passed_headers(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {
        name: value
        for name, value in lowered
        if (name in _HEADERS or name.startswith(_HEADER_FAMILIES))
        and value.isascii()
        and value.isprintable()
    }


def confine(body: Json, route: ApiRoute, *, online: bool) -> Json:
    """The body without what the agent may not have the provider do."""
    if route.is_online and not online:
        raise ValueError("the task's network is not public, so the provider may not search")
    dropped = _DROPPED if online else _DROPPED + _ONLINE_KEYS
    body = {key: value for key, value in body.items() if key not in dropped}
    body = _confined(body, online)
    if body.get("tools") == []:
        body = {key: body[key] for key in body if key not in ("tools", "tool_choice")}
    if route.protocol == "openai-chat" and body.get("stream"):
        theirs = body.get("stream_options")
        options = theirs if isinstance(theirs, dict) else {}
        body = body | {"stream_options": options | {"include_usage": True}}
    return body


def _confined(part: Any, online: bool) -> Any:
    """A request, a message or a block. Each may declare tools, or name a file by its address."""
    if not isinstance(part, dict):
        return part
    if not online and _is_fetched(part):
        raise ValueError("the task has no network, so send a file's content and not its URL")
    for key in _NESTED:
        if isinstance(inner := part.get(key), list):
            kept = (each for each in inner if not _is_withheld(each, online, key == "tools"))
            part = part | {key: [_confined(each, online) for each in kept]}
        elif key in ("source", "output") and isinstance(inner, dict):
            part = part | {key: _confined(inner, online)}
    return part


def _is_withheld(part: object, online: bool, is_tool: bool) -> bool:
    match part:
        case {"type": "tool_addition", "tool": {"definition": tool}}:
            return _is_withheld(tool, online, True)
        case {"type": "shell", "environment": {"type": place}} if place != "local":
            return not online  # It is in a container of the provider's, which may have a network.
    return is_tool and type_of(part).startswith(_DROPPED_TOOLS + (() if online else _ONLINE_TOOLS))


def _is_fetched(part: Json) -> bool:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"file_url": str(url)}:
            return not url.startswith("data:")
    return type_of(part) == "url"
