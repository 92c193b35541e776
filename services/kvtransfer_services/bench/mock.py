"""The router benchmark's workers, which have no model: ours over gRPC, and vLLM's over HTTP.

Both kinds give each request's first token at once, and the others `INTERVAL` apart. An answer of
`TORRENT` tokens has no pauses, and large steps.
"""

import asyncio
import json
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import ClassVar

import grpc
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from kvtransfer import Handoff, KVLayout, Prompt
from kvtransfer.client.values import CALL_FIELD, EARLY_FIELD, SECONDS_FIELD, ticket_params
from kvtransfer.rpc.codec import layout_to_proto
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2, vllm_pb2, vllm_pb2_grpc, worker_pb2_grpc
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer_services.router.fleet.index import Chains, KeySpace

INTERVAL, TORRENT = 0.25, 100_000
_TOKEN = 1000
_SOURCE = Source(Address("127.0.0.1", 1), b"", b"", 8)
_TICKET = Ticket("mock", b"", 1, (_SOURCE,))
_OFFER = ticket_params(_TICKET)
_SCORES = pb.Logprobs(top_tokens=range(_TOKEN, _TOKEN + 20), top_logprobs=[-1.0] * 20)


class _MockWorker(worker_pb2_grpc.WorkerServicer):
    """An embedded worker. It caches each salted prompt and never evicts: an index's worst case."""

    def __init__(self, role: str, layout: KVLayout, seats: int) -> None:
        self._space = KeySpace(layout.model, layout.planes[0].dtype, layout.groups[0].block_size)
        self._uncached: list[pb.Prompt] = []
        self._ticket = Ticket(layout.model, b"", 1, (_SOURCE,)).to_proto()
        self._info = pb.WorkerInfo(
            role=role,
            layout=layout_to_proto(layout),
            max_model_len=1 << 20,
            max_requests=seats,
            incarnation=secrets.token_hex(8),
        )

    async def Watch(self, request: object, context: object) -> AsyncIterator[pb.Report]:
        yield pb.Report(info=self._info)
        while True:
            await asyncio.sleep(0.02)
            prompts, self._uncached = self._uncached, []
            if prompts:
                chains = [Chains(Prompt(each.tokens, salt=each.salt)) for each in prompts]
                yield pb.Report(stored=[key for each in chains for key in each[self._space].keys])

    async def Prefill(
        self, request: pb.PrefillRequest, context: object
    ) -> AsyncIterator[pb.PrefillEvent]:
        self._cache(request.prompt)
        yield pb.PrefillEvent(ticket=self._ticket)
        yield pb.PrefillEvent(done={})

    async def Decode(self, request: pb.DecodeRequest, context: object) -> AsyncIterator[pb.Step]:
        self._cache(request.prompt)
        handoff = pb.Handoff(route="disaggregated" if request.HasField("ticket") else "local")
        scores = [_SCORES] if request.sampling.max_tokens == TORRENT else []
        async for at, reason in _pace(request.sampling.max_tokens):
            step = partial(pb.Step, tokens=[_TOKEN], logprobs=scores, finish_reason=reason)
            for sample in range(request.n or 1):
                yield step(sample=sample, handoff=None if at or sample else handoff)

    def _cache(self, prompt: pb.Prompt) -> None:
        if prompt.salt:
            self._uncached.append(prompt)


class _MockVllmCalls(vllm_pb2_grpc.VllmCallsServicer):
    """The gRPC calls that our connector adds to a vLLM worker."""

    early: ClassVar[dict[str, asyncio.Queue[vllm_pb2.EarlyOffer]]] = {}
    """What each router's client is yet to be sent."""
    pulled: ClassVar[dict[str, bool]] = {}
    """Whether each stream had a ticket, until its router asks."""

    async def WatchOffers(
        self, request: pb.WatchRequest, context: object
    ) -> AsyncIterator[vllm_pb2.EarlyOffer]:
        offers = self.early[request.caller] = asyncio.Queue()
        yield vllm_pb2.EarlyOffer()
        while True:
            yield await offers.get()

    async def GetHandoffs(self, request: vllm_pb2.VllmCall, context: object) -> vllm_pb2.Handoffs:
        return vllm_pb2.Handoffs(handoffs=[_handoff(self.pulled.pop(request.name)).to_proto()])

    async def Abandon(self, request: vllm_pb2.VllmCall, context: object) -> connector_pb2.Ack:
        return connector_pb2.Ack()


def _handoff(pulled: bool) -> Handoff:
    return Handoff("disaggregated", "local", 1) if pulled else Handoff("local")


async def _pace(count: int) -> AsyncIterator[tuple[int, str | None]]:
    for at in range(count):
        if at:
            await asyncio.sleep(0 if count == TORRENT else INTERVAL)
        yield at, "length" if at == count - 1 else None


async def _complete(request: Request) -> Response:
    asked = json.loads(await request.body())
    handed = asked.get("kv_transfer_params") or {}
    call, pulled = handed.get(CALL_FIELD, ""), bool(handed.get("do_remote_prefill"))
    if handed.get(EARLY_FIELD):
        early = vllm_pb2.EarlyOffer(call=call, ticket=_TICKET.to_proto())
        _MockVllmCalls.early[call.partition("/")[0]].put_nowait(early)
    if call and asked.get("stream"):
        _MockVllmCalls.pulled[call] = pulled

    def body(reason: str | None) -> dict[str, object]:
        text = "a" * 1000 if asked["max_tokens"] == TORRENT else "a"
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
        return {"id": "mock", "choices": [choice], "kv_transfer": {"route": _handoff(pulled).route}}

    async def events() -> AsyncIterator[str]:
        async for _, reason in _pace(asked["max_tokens"]):
            yield f"data: {json.dumps(body(reason))}\n\n"
        yield "data: [DONE]\n\n"

    if asked.get("stream"):
        return StreamingResponse(events(), media_type="text/event-stream")
    async for _ in _pace(asked["max_tokens"]):
        pass
    told = _OFFER | {"kv_transfer": vars(_handoff(pulled)), SECONDS_FIELD: [0, 0]}
    return JSONResponse(body("length") | {"kv_transfer_params": told})


async def _tokenize(request: Request) -> Response:
    words = json.loads(await request.body())["prompt"].split()
    return JSONResponse({"tokens": [hash(word) % 50_000 for word in words]})


async def _serve(model: str, seats: int) -> None:
    """Print prefill's and decode's ports for gRPC and then for HTTP, and serve for ever."""
    layout, servers, ports = KVLayout.from_model(model, weights_id="mock", block_size=16), [], []
    for role in ("prefill", "decode"):
        # As a real worker does, it lets an idle router ping as often as it likes.
        servers.append(server := grpc.aio.server(options=[("grpc.http2.max_ping_strikes", 0)]))
        worker_pb2_grpc.add_WorkerServicer_to_server(_MockWorker(role, layout, seats), server)
        vllm_pb2_grpc.add_VllmCallsServicer_to_server(_MockVllmCalls(), server)
        ports.append(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
    app = Starlette()
    app.add_route("/v1/completions", _complete, ["POST"])
    app.add_route("/tokenize", _tokenize, ["POST"])
    app.add_route("/health", lambda _: JSONResponse({}))
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=3600, backlog=4096)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in servers]
    print(*ports, *(listener.getsockname()[1] for listener in listeners), flush=True)
    await uvicorn.Server(config).serve(listeners)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], int(sys.argv[2])))
