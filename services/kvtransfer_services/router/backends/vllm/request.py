"""What each leg of a request is sent, and the little that routing must know of it. Pure.

vLLM judges the request, so nothing here refuses a field, however wrong its type.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvtransfer.client.values import CALL_FIELD
from kvtransfer_services.router.http.responses import Json

_PEER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
"""They name addresses for a worker to dial, so no client may set one or see one."""
_OF_THE_ANSWER = ("stream_options", "max_completion_tokens", "min_tokens", "return_token_ids")
_OF_THE_TEMPLATE = (
    "model",
    "tools",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
)
_NEED_LOGITS = ("prompt_logprobs", "prompt_logprob_token_ids")
_NO_PLAIN_PROMPT = ("echo", "use_beam_search", "prompt_embeds")


def without_peers(body: Mapping[str, Any]) -> Json:
    return {name: value for name, value in body.items() if name not in _PEER_FIELDS}


@dataclass(frozen=True)
class Asked:
    path: str
    body: Json
    headers: Mapping[str, str]

    def for_prefill(self, call: str) -> bytes:
        """All that may shape the prompt stays, and the answer shrinks to one token."""
        body = {name: value for name, value in self.body.items() if name not in _OF_THE_ANSWER}
        body |= {"stream": False, "max_tokens": 1, "n": 1}
        return _leg(body, {"do_remote_decode": True}, call)

    def for_decode(self, call: str, ticket: Json | None) -> bytes:
        return _leg(self.body, ticket or {}, call)

    def for_tokenize(self) -> bytes:
        """Without its media, which would be fetched and processed a third time."""
        body = {name: self.body[name] for name in _OF_THE_TEMPLATE if name in self.body}
        if not self._is_chat:
            return _dump(body | {"prompt": self.prompts[0]})
        return _dump(body | {"messages": [_text_of(each) for each in self._messages]})

    @cached_property
    def prompts(self) -> list[Any]:
        """As they were given. A chat is one."""
        given = self._messages if self._is_chat else self.body.get("prompt")
        is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
        return list(given or ()) if is_many else [given]

    @property
    def choices(self) -> int:
        return len(self.prompts) * (self.number("n") or 1)

    @property
    def token_ids(self) -> list[int] | None:
        """If the prompt came as such."""
        prompt = self.prompts[0]
        if self._is_chat or not isinstance(prompt, list):
            return None
        return [each for each in prompt if type(each) is int and 0 <= each < 1 << 32]

    @property
    def media(self) -> int:
        """How many images and clips it has."""
        return sum(len(_parts(each)) - len(_parts(_text_of(each))) for each in self._messages)

    @property
    def can_split(self) -> bool:
        """A ticket is for one prompt, and KV holds no logits with which to score it."""
        scored = any(self.body.get(name) is not None for name in _NEED_LOGITS)
        return len(self.prompts) == 1 and not (scored or any(map(self.body.get, _NO_PLAIN_PROMPT)))

    def number(self, name: str) -> int:
        """vLLM also takes 2.0 and "2". 0 if it is absent or no number."""
        try:
            return max(int(float(self.body[name])), 0)
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0

    def text(self, name: str) -> str:
        return value if isinstance(value := self.body.get(name), str) else ""

    @property
    def _is_chat(self) -> bool:
        return "/chat/" in self.path

    @property
    def _messages(self) -> list[Any]:
        messages = self.body.get("messages")
        return messages if self._is_chat and isinstance(messages, list) else []


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _text_of(message: Any) -> Any:
    if not (parts := _parts(message)):
        return message
    kept = [part for part in parts if not isinstance(part, dict) or "text" in part]
    return message | {"content": kept}


def _leg(body: Json, params: Json, call: str) -> bytes:
    # Never empty, so it also displaces what a client slipped into `vllm_xargs`.
    return _dump(without_peers(body) | {"kv_transfer_params": params | {CALL_FIELD: call}})


def _dump(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
