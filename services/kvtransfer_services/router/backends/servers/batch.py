"""Serves a completion of many prompts in slices, so that it cannot fill an engine's own queue."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from fastapi.responses import Response

from kvtransfer import Handoff
from kvtransfer_services.router.backends.base import PROMPTS_AT_ONCE
from kvtransfer_services.router.backends.servers.request import ServerRequest
from kvtransfer_services.router.http.responses import (
    Emit,
    Json,
    WorkerRefusedError,
    dump_json,
    event,
)
from kvtransfer_services.router.status.record import total_handoff

SLICE_PROMPTS = 16

Serve = Callable[[ServerRequest, Emit, bool], Awaitable[None]]
"""Dispatches one slice. The last argument says whether it is the first."""


class Batch:
    """Joins the slices' replies into the one that an engine would have given."""

    def __init__(self, body: ServerRequest, emit: Emit) -> None:
        self._body, self._emit = body, emit
        self._head: Json = {}
        self._choices: list[Json] = []
        self._usages: dict[int, Json] = {}
        """Each slice's usage so far, by its first prompt."""
        self._handoffs: list[Handoff] = []
        self._is_stream = False
        self._held: Json | None = None
        """The latest chunk that ended a slice. Should it be the last, it gets `kv_transfer`."""

    async def answer(self, serve: Serve) -> None:
        """Serve a few slices at a time. An error cancels them all."""
        body, firsts = self._body, iter(range(0, len(self._body.prompts), SLICE_PROMPTS))

        async def work() -> None:
            for first in firsts:
                fields = body.body | {"prompt": body.prompts[first : first + SLICE_PROMPTS]}
                await serve(replace(body, body=fields), partial(self._take, first), not first)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(PROMPTS_AT_ONCE // SLICE_PROMPTS):
                    workers.create_task(work())
        except* Exception as errors:
            raise errors.exceptions[0] from None
        last = self._head | {"choices": sorted(self._choices, key=itemgetter("index"))}
        if self._usages:
            last["usage"] = _total(list(self._usages.values()))
        moved = {"kv_transfer": vars(total_handoff(self._handoffs))}
        if not self._is_stream:
            await self._emit(Response(dump_json(last | moved), media_type="application/json"))
        elif self._held and not self._usages:
            await self._emit(event(self._held | moved))
        else:
            await self._emit((event(self._held) if self._held else b"") + event(last | moved))

    async def _take(self, first: int, part: Response | bytes) -> None:
        if isinstance(part, Response):
            self._choices += self._read(first, json.loads(bytes(part.body)))["choices"]
            return
        self._is_stream, chunks = True, []
        for line in (line for line in part.split(b"\n") if line.startswith(b"data:")):
            if "error" in (chunk := json.loads(line[5:])):
                raise WorkerRefusedError(Response(line[5:], 400, media_type="application/json"))
            ends_slice = "kv_transfer" in chunk
            if (chunk := self._read(first, chunk))["choices"] and ends_slice:
                chunk, self._held = self._held, chunk
            if chunk and chunk["choices"]:
                chunks.append(chunk)
        if chunks:
            await self._emit(b"".join(map(event, chunks)))

    def _read(self, first: int, reply: Json) -> Json:
        """Note a slice's totals, and return its reply or chunk as a part of the whole."""
        if moved := reply.pop("kv_transfer", None):
            self._handoffs.append(Handoff(**moved))
        if usage := reply.get("usage"):
            self._usages[first] = usage
        for choice in reply["choices"]:
            choice["index"] += first * (self._body.number("n") or 1)
        self._head = self._head or {k: v for k, v in reply.items() if k not in ("choices", "usage")}
        return reply | {name: self._head[name] for name in ("id", "created") if name in self._head}


def _total(values: list[Any]) -> Any:
    """Add up counts, and objects of counts."""
    if not (values := [each for each in values if each is not None]):
        return None
    if not isinstance(values[0], dict):
        return sum(values) if isinstance(values[0], int) else values[0]
    names = dict.fromkeys(name for each in values for name in each)
    return {name: _total([each.get(name) for each in values]) for name in names}
