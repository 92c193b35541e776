"""A vLLM without a model: its HTTP API, around our real StatusService."""

import asyncio
import base64
import json
import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import grpc
from aiohttp import web

from kvtransfer import Ticket, Trust
from kvtransfer.adapter.ranks import GroupOffer
from kvtransfer.adapter.service import StatusService
from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.client.values import (
    CALL_FIELD,
    EARLY_FIELD,
    FAILURE_FIELD,
    SECONDS_FIELD,
    ticket_params,
)
from kvtransfer.integrations.vllm.events import EventTap, EventThread, EventTranslator
from kvtransfer.layout import KVLayout, Sharding
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.trust import Address
from tests.router.vllm_events import BlockStored, Pool

WORDS = ["one", " two", " three"]
MOVED = Handoff("disaggregated", "zmq", 7, 700, 0.5)
MAX_MODEL_LEN = 2048
_ENDS = {}


class ReleasedService(StatusService):
    def WatchOffers(self, request, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")

    OfferCached = StatusService.Prefill


class FakeVllm:
    """Answers with WORDS. A token is a byte of the prompt.

    With `overlaps=False` it has only the calls of the first release.
    """

    def __init__(self, role, model, *, dtype=None, tp=1, tls=None, trust=None, **options):
        self.role, self._tls, self._trust = role, tls, trust or Trust()
        self._host, self._port = options.pop("host", "127.0.0.1"), options.pop("port", 0)
        self._service = StatusService if options.pop("overlaps", True) else ReleasedService
        self._kv_port = options.pop("kv_port", 0)
        self.engines = []
        """The data-parallel engines that its /metrics name, and that its API serves."""
        first, *others = (
            KVLayout.from_model(model, block_size=16, dtype=dtype, sharding=Sharding(tp=tp), rank=r)
            for r in range(tp)
        )
        self._options = {"role": options.pop("says", role), "layout": first, "other_ranks": others}
        self._options |= {
            "incarnation": uuid.uuid4().hex,
            "max_requests": 256,
            "allow_lossy": False,
        }
        self._options |= {"max_model_len": MAX_MODEL_LEN} | options
        self.reset()

    def reset(self):
        self.bodies, self.headers, self.tokenized = [], [], []
        self.running, self.leases, self.answered = {}, set(), 0
        self.forwarded, self.stored = [], {}
        self.slow = ()
        """The paths that do not answer."""
        self.hang_after = None
        """After this many events, or before a whole reply, a request waits to be aborted."""
        self.frozen = self.queued = False
        """While `queued`, a prefill has no blocks, and so no ticket."""
        self.failure = ""
        self.instead = None
        """Given the body, returns another reply, or other events."""

    def __enter__(self):
        self._pool, listen = Pool(), Address(self._host, self._kv_port)
        self.status = self._service(self._info, self._offer_cached)
        self.status.listen(listen, self._trust)
        translator = EventTranslator(self._info(), self.status.reporter.on_cache_event)
        self._tap, self._events = EventTap(self._pool), EventThread(translator)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        port = self._run(self._listen())
        scheme = "https" if self._tls else "http"
        self.address = f"{scheme}://{self._host}:{port}?kv_port={self.status.port}"
        return self

    def __exit__(self, *_):
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def kill(self):
        async def kill():
            for connection in self._runner.server.connections if self._runner.server else ():
                connection.transport and connection.transport.abort()
            await self._runner.cleanup()

        self._run(kill())
        self.status.close()
        self._events.close()

    def cache(self, text, **fields):
        tokens = list(text.encode())[: len(text) // 16 * 16]
        names = [uuid.uuid4().int for _ in range(len(tokens) // 16)]
        self._pool.kv_event_queue.append(BlockStored(names, None, tokens, **fields))
        self._pool.take_events()
        self._events.put(self._tap.take())

    def ticket(self, tokens=8):
        source = Source(Address(self._host, self.status.port), b"", b"secret", 1.0)
        return Ticket("model", b"", tokens, (source,))

    def _offer_cached(self, prompt):
        self.leases.add(prompt)
        answer = Future()
        answer.set_result(GroupOffer(self.ticket(len(prompt)), lambda: self.leases.discard(prompt)))
        return answer

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _info(self):
        return WorkerInfo(
            blocks_total=1024,
            blocks_in_use=len(self.running),
            leases=len(self.leases),
            requests_total=len(self.bodies),
            prompt_tokens_computed=0,
            tokens_pulled=0,
            pull_failures={},
            fallbacks={},
            **self._options,
        )

    async def _listen(self):
        @web.middleware
        async def thawed(request, handler):
            while self.frozen or request.path in self.slow:
                await asyncio.sleep(0.01)
            return await handler(request)

        app = web.Application(client_max_size=1 << 30, middlewares=[thawed])
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/responses/render", self._other)
        app.router.add_route("*", "/v1/responses/{id}{cancel:(/cancel)?}", self._stored)
        app.router.add_post("/v1/{route:(chat/)?completions|responses|messages}", self._to_engine)
        app.router.add_route("*", "/{path:.*}", self._other)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self._port, ssl_context=self._tls).start()
        return self._runner.addresses[0][1]

    async def _health(self, request):
        return web.Response()

    async def _models(self, request):
        cards = [{"id": "served", "parent": None}, {"id": "sql", "parent": "served"}]
        return web.json_response({"object": "list", "data": cards})

    async def _tokenize(self, request):
        self.tokenized.append(body := await request.json())
        return web.json_response({"tokens": tokens_of(body)})

    async def _metrics(self, request):
        line = 'vllm:kvtransfer_kv_port{{engine="{0}",node="0",rank="{0}"}} {1}.0\n'
        ranks = enumerate(self.engines)
        return web.Response(text="".join(line.format(n, e.status.port) for n, e in ranks))

    async def _stored(self, request):
        if response := self.stored.get(request.match_info["id"]):
            cancelled = {"status": "cancelled"} if request.match_info["cancel"] else {}
            return web.json_response(response | cancelled)
        return web.json_response({"error": {"message": "no such response"}}, status=404)

    async def _other(self, request):
        self.forwarded.append((request.path, await request.read()))
        return web.json_response({"data": [{"path": request.path, "kv_transfer_params": {"a": 1}}]})

    async def _to_engine(self, http):
        rank = http.headers.get("X-data-parallel-rank")
        return await (self.engines[int(rank)] if rank else self)._generate(http)

    async def _generate(self, http):
        self.bodies.append(body := await http.json())
        self.headers.append(http.headers)
        params, name = body["kv_transfer_params"], uuid.uuid4().hex
        request = SimpleNamespace(
            request_id=name, kv_transfer_params=params, num_prompt_tokens=8, num_computed_tokens=0
        )
        request.arrival_time, request.num_output_tokens = time.time(), 0
        self.running[name] = request
        self.status.on_request(
            request, params.get(CALL_FIELD, ""), bool(params.get("do_remote_decode"))
        )
        try:
            reply = self.instead and self.instead(body)
            if isinstance(reply, web.Response):
                return reply
            told = {}
            if params.get("do_remote_decode"):
                while self.queued:
                    await asyncio.sleep(0.01)
                self.leases.add(name)
                self.status.on_offer(request, lambda: self.leases.discard(name))
                source = replace(self.ticket().sources[0], lease=name.encode())
                _ENDS[source.lease] = lambda: self.leases.discard(name)
                told = ticket_params(ticket := replace(self.ticket(), sources=(source,)))
                told["remote_prefill_cached_tokens"] = 5
                told |= {FAILURE_FIELD: self.failure} if self.failure else {}
                if params.get(EARLY_FIELD):
                    self.status.on_early_ticket(request, ticket, tokens_of(body), 5)
            elif params.get("do_remote_prefill"):
                self.status.on_handoff(request, MOVED)
                if self._service is StatusService:
                    told = {"kv_transfer": vars(MOVED), SECONDS_FIELD: [0.001, 0.002]}
            request.num_output_tokens = 1
            self.status.on_step()
            whole = answer(http.path, body) | {"kv_transfer_params": told}
            if body.get("store"):
                self.stored[whole["id"]] = whole
            if body.get("stream"):
                usual = named_events(whole) if "choices" not in whole else events(body)
                return await self._stream(http, reply or usual, params)
            await self._hang(0)
            _confirm(params)
            self.answered += 1
            return web.json_response(whole)
        finally:
            self.status.on_finish(request)
            self.running.pop(name, None)

    async def _stream(self, http, events, params):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        await response.write(b": keep-alive\n\n")
        for sent, event in enumerate(events):
            await self._hang(sent)
            _confirm(params)
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if "completions" in http.path:
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _hang(self, sent):
        while self.hang_after == sent:
            await asyncio.sleep(0.01)


def ticket_of(params):
    return Ticket.from_bytes(base64.b64decode(params["ticket"]))


def _confirm(params):
    """End the lease of a decode leg's ticket, as its pull would."""
    if params.get("do_remote_prefill"):
        _ENDS[ticket_of(params).sources[0].lease]()


def tokens_of(body):
    text = body["prompt"] if "prompt" in body else json.dumps(body.get("messages"))
    return list(str(text).encode())


def _prompts(body):
    given = body.get("prompt")
    return given if isinstance(given, list) and given and isinstance(given[0], str) else [given]


def answer(path, body):
    """Each of several prompts is answered with itself."""
    text, prompts = "".join(WORDS), _prompts(body)
    if "responses" in path:
        return {"id": body.get("request_id"), "status": "completed", "output_text": text}
    if "messages" in path:
        return {"type": "message", "content": [{"type": "text", "text": text}]}
    texts = enumerate(prompts if len(prompts) > 1 else [text])
    choices = [{"index": at, "text": each, "finish_reason": "length"} for at, each in texts]
    usage = {"usage": {"prompt_tokens": len(prompts)}} if prompts[1:] else {}
    return {"choices": choices} | usage


def named_events(whole):
    """Those of a response or of a message."""
    if "content" in whole:
        yield {"type": "message_start", "message": whole | {"content": []}}
        yield from ({"type": "content_block_delta", "delta": word} for word in WORDS)
        yield {"type": "message_stop"}
        return
    yield {"type": "response.created", "response": whole | {"status": "in_progress"}}
    yield from ({"type": "response.output_text.delta", "delta": word} for word in WORDS)
    yield {"type": "response.completed", "response": whole}


def events(body):
    for word in WORDS:
        reason = "length" if word == WORDS[-1] else None
        for index in range(body.get("n", 1) * len(_prompts(body))):
            yield {"choices": [{"index": index, "text": word, "finish_reason": reason}]}
    if body.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": {"completion_tokens": len(WORDS)}}
