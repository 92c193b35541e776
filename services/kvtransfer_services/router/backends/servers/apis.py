"""How the APIs that generate differ: in the prefill leg's body, and in how they spell a chat.

`as_chat` only serves to estimate a prompt, so it follows vLLM's own conversion and refuses nothing.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kvtransfer_services.router.http.paths import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from kvtransfer_services.router.http.responses import Json

_MEDIA = {"type": "media"}
_MEDIA_TYPES = ("image", "document", "input_image", "input_file", "input_audio", "input_video")
_TOOL_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")


class Api(NamedTuple):
    """One route that generates."""

    limits: tuple[str, ...]
    """The fields that limit the answer. The first that is set counts."""
    for_prefill: Mapping[str, Any]
    """What prefill's leg sets, so that it gives one token and stores nothing."""
    as_chat: Callable[[Json], Json] | None = None
    """Gives the `messages` and `tools` of the same prompt as a chat, if it is not one already."""


def _objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _content(value: object) -> Any:
    """Keep a message's text and the places of its media."""
    if isinstance(value, str):
        return value
    kept = (each for each in _objects(value) if "text" in each or each.get("type") in _MEDIA_TYPES)
    return [{"type": "text", "text": each["text"]} if "text" in each else _MEDIA for each in kept]


def _tools(tools: list[Json]) -> Json:
    functions = ({name: tool[name] for name in _TOOL_FIELDS if name in tool} for tool in tools)
    return {"tools": [{"type": "function", "function": each} for each in functions] or None}


def _call(identity: object, name: object, arguments: object) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _responses_as_chat(body: Json) -> Json:
    given, system = body.get("input"), body.get("instructions")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else _objects(given):
        if item.get("type") == "function_call":
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append({"role": "assistant"})
            call = _call(item.get("call_id"), item.get("name"), item.get("arguments"))
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.get("type") == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": _content(item.get("output"))}
            messages.append({"role": "tool"} | result)
        elif "role" in item:
            messages.append({"role": item["role"], "content": _content(item.get("content"))})
    tools = [tool for tool in _objects(body.get("tools")) if tool.get("type") == "function"]
    return {"messages": messages} | _tools(tools)


def _messages_as_chat(body: Json) -> Json:
    system = body.get("system")
    if not isinstance(system, str):  # vLLM drops the line that differs in each of a client's calls.
        texts = (str(block.get("text", "")) for block in _objects(system))
        system = "".join(
            text for text in texts if not text.startswith("x-anthropic-billing-header")
        )
    messages = [{"role": "system", "content": system}] if system else []
    messages += (turn for each in _objects(body.get("messages")) for turn in _turns(each))
    tools = [t | {"parameters": t.get("input_schema")} for t in _objects(body.get("tools"))]
    return {"messages": messages} | _tools(tools)


def _turns(message: Json) -> Iterator[Json]:
    """Yield the results of tools that an Anthropic message has, and then the rest of it."""
    turn, calls = {"role": message.get("role"), "content": _content(message.get("content"))}, []
    for block in _objects(message.get("content")):
        if block.get("type") == "tool_use":
            calls.append(_call(block.get("id"), block.get("name"), json.dumps(block.get("input"))))
        elif block.get("type") == "tool_result":
            content = _content(block.get("content"))
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
    if calls or turn["content"]:
        yield turn | ({"tool_calls": calls} if calls else {})


_OPENAI = Api(("max_completion_tokens", "max_tokens"), {"stream": False, "max_tokens": 1, "n": 1})
_UNSTORED = {"stream": False, "max_output_tokens": 1, "store": False, "background": False}
APIS = {
    COMPLETIONS: _OPENAI,
    CHAT: _OPENAI,
    RESPONSES: Api(("max_output_tokens",), _UNSTORED, _responses_as_chat),
    MESSAGES: Api(("max_tokens",), {"stream": False, "max_tokens": 1}, _messages_as_chat),
}
