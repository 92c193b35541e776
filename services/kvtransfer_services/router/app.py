"""The router's HTTP routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvtransfer.client import WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.layout import Checkpoint
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.errors import ErrorBody, UnknownModelError, failure_of
from kvtransfer_services.router.fleet import Fleet
from kvtransfer_services.router.generation import Generator
from kvtransfer_services.router.guard import Guard
from kvtransfer_services.router.logprobs import Json
from kvtransfer_services.router.metrics import Metrics
from kvtransfer_services.router.replies import ChatReply, CompletionReply, Reply
from kvtransfer_services.router.responses import GeneratedResponse
from kvtransfer_services.router.route import BodyRoute
from kvtransfer_services.router.schema import ChatRequest, CompletionRequest, GenerationRequest
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.tokenizer import Tokenizer
from kvtransfer_services.router.worker import Worker

_COUNTERS = (
    "max_model_len",
    "blocks_total",
    "blocks_in_use",
    "leases",
    "requests_total",
    "prompt_tokens_computed",
    "tokens_pulled",
    "pull_failures",
    "fallbacks",
    "store",
)


def create_app(settings: RouterSettings) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model)
    fleet = Fleet(settings, checkpoint.fingerprint)
    dispatcher = Dispatcher(fleet, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with fleet:
            yield
        if dispatcher.stored:
            await dispatcher.stored.close()

    async def refuse(_: Request, error: Exception) -> Response:
        return failure_of(error).response()

    # The documentation pages would load their scripts from another site.
    app = FastAPI(title="kvtransfer", lifespan=lifespan, docs_url=None, redoc_url=None)
    for kind in (KVTransferError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, key=settings.api_key)
    app.state.generator = generator = Generator(Tokenizer(checkpoint), dispatcher)
    app.include_router(_openai_routes(settings.model, generator))
    app.include_router(_operator_routes(fleet, dispatcher.metrics))
    return app


def _openai_routes(model: str, generator: Generator) -> APIRouter:
    routes = APIRouter(prefix="/v1", responses={s: {"model": ErrorBody} for s in ("4XX", "5XX")})
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvtransfer"}

    def check_model(asked: str | None) -> None:
        if asked not in (None, model):
            raise UnknownModelError(f"the model {asked!r} is not served here; ask for {model!r}")

    async def answer(request: GenerationRequest, kind: type[Reply]) -> Response:
        check_model(request.model)
        request_id = f"{kind.ID_PREFIX}-{secrets.token_hex(16)}"
        orders = await generator.orders(request, request_id)
        reply = kind(request_id, model, generator.tokenizer, request, orders)
        return GeneratedResponse(reply, generator.run(request, orders), request.stream)

    async def completions(request: CompletionRequest) -> Response:
        return await answer(request, CompletionReply)

    async def chat_completions(request: ChatRequest) -> Response:
        return await answer(request, ChatReply)

    for path, endpoint in (("/completions", completions), ("/chat/completions", chat_completions)):
        routes.add_api_route(path, endpoint, methods=["POST"], route_class_override=BodyRoute)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @routes.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        return card

    return routes


def _operator_routes(fleet: Fleet, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> Response:
        if fleet.is_ready:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "waiting", "waiting_for": fleet.missing_roles}, 503)

    @routes.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/cluster")
    async def cluster() -> Json:
        workers = fleet.workers
        rows = list(map(_row, workers, await asyncio.gather(*map(fleet.describe, workers))))
        for (role, name), reason in fleet.unresolved.items():
            named = {"address": name, "role": role, "state": "unreachable", "reason": reason}
            rows.append(named | dict.fromkeys(("model", "indexed_blocks", *_COUNTERS)))
        return {"workers": rows}

    return routes


def _row(worker: Worker, info: WorkerInfo | None) -> Json:
    return {
        "address": worker.address,
        "role": worker.role,
        "state": worker.state,
        "reason": worker.reason,
        "model": info and info.layout.model,
        "indexed_blocks": info and len(worker.index),
        **{name: info and getattr(info, name) for name in _COUNTERS},
    }
