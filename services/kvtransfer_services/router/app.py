"""The router's HTTP routes."""

import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import fields
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from kvtransfer.client import WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.layout import Checkpoint
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.errors import UnknownModelError, WrongApiKeyError, failure_of
from kvtransfer_services.router.fleet import Fleet, Worker
from kvtransfer_services.router.generation import Generator
from kvtransfer_services.router.replies import ChatReply, CompletionReply, Json, Reply
from kvtransfer_services.router.responses import GeneratedResponse
from kvtransfer_services.router.schema import ChatRequest, CompletionRequest, GenerationRequest
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.tokenizer import Tokenizer

_COUNTERS = [field.name for field in fields(WorkerInfo) if field.name not in ("role", "layout")]


def create_app(settings: RouterSettings) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model)
    fleet = Fleet(settings, checkpoint.fingerprint)
    generator = Generator(Tokenizer(checkpoint), Dispatcher(fleet, settings.min_remote_tokens))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with fleet:
            yield

    async def refuse(_: Request, error: Exception) -> Response:
        return failure_of(error).response()

    # The documentation pages would load their scripts from another site.
    app = FastAPI(title="kvtransfer", lifespan=lifespan, docs_url=None, redoc_url=None)
    for kind in (KVTransferError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    guards = [_require_key(settings.api_key)] if settings.api_key else []
    app.include_router(_openai_routes(settings.model, generator), dependencies=guards)
    app.include_router(_operator_routes(fleet, guards))
    return app


def _require_key(key: str) -> params.Depends:
    async def check(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if not (given and hmac.compare_digest(given.credentials.encode(), key.encode())):
            raise WrongApiKeyError("the API key is missing or wrong; send it as a bearer token")

    return params.Depends(check)


def _openai_routes(model: str, generator: Generator) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvtransfer"}

    def check_model(asked: str | None) -> None:
        if asked not in (None, model):
            raise UnknownModelError(f"the model {asked!r} is not served here; ask for {model!r}")

    async def answer(request: GenerationRequest, kind: type[Reply]) -> Response:
        check_model(request.model)
        choices = await generator.choices(request)
        reply = kind(model, request, choices)
        return GeneratedResponse(reply, generator.run(choices, reply.id), request.stream)

    @routes.post("/completions")
    async def completions(request: CompletionRequest) -> Response:
        return await answer(request, CompletionReply)

    @routes.post("/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return await answer(request, ChatReply)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @routes.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        return card

    return routes


def _operator_routes(fleet: Fleet, guards: list[params.Depends]) -> APIRouter:
    """Probes carry no key. /cluster needs it, since it shows internal addresses."""
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> Response:
        if fleet.is_ready:
            return JSONResponse({"status": "ready"})
        missing = sorted(role for role in {w.role for w in fleet.workers} if not fleet.ready(role))
        return JSONResponse({"status": "waiting", "waiting_for": missing}, 503)

    @routes.get("/cluster", dependencies=guards)
    async def cluster() -> Json:
        await fleet.refresh()
        return {"workers": [_describe(worker) for worker in fleet.workers]}

    return routes


def _describe(worker: Worker) -> Json:
    # What an unreachable worker last said is no longer known to be true.
    info = None if worker.state == "unreachable" else worker.info
    return {
        "address": worker.address,
        "role": worker.role,
        "state": worker.state,
        "reason": worker.reason,
        "model": info.layout.model if info else None,
        **{name: getattr(info, name) if info else None for name in _COUNTERS},
    }
