"""The router's HTTP routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvtransfer.client import WorkerInfo
from kvtransfer.layout import Checkpoint
from kvtransfer_services.router.choice import Chooser
from kvtransfer_services.router.embedded import routes as embedded_routes
from kvtransfer_services.router.errors import ErrorBody, response_to
from kvtransfer_services.router.fleet import Fleet
from kvtransfer_services.router.generation import Generator
from kvtransfer_services.router.guard import Guard
from kvtransfer_services.router.logprobs import Json
from kvtransfer_services.router.metrics import Metrics
from kvtransfer_services.router.responses import Answers
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.tokenizer import Tokenizer
from kvtransfer_services.router.vllm.routes import routes as vllm_routes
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


def create_app(settings: RouterSettings, answers: Answers) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model)
    fleet = Fleet(settings, checkpoint.fingerprint)
    chooser = Chooser(fleet, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with fleet, chooser.stored or nullcontext():
            yield

    async def refuse(_: Request, error: Exception) -> Response:
        return response_to(error)

    # The documentation pages would load their scripts from another site, and a redirect would go
    # to whichever host the client had named.
    app = FastAPI(
        title="kvtransfer", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, key=settings.api_key, trust=settings.trust)
    if settings.drives_vllm:
        openai = vllm_routes(chooser, answers)
    else:
        generator = Generator(Tokenizer(checkpoint), chooser)
        openai = embedded_routes(settings.model, generator, answers)
    errors: dict[int | str, Json] = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}
    app.include_router(openai, prefix="/v1", responses=errors)
    app.include_router(_operator_routes(fleet, chooser.metrics))
    return app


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
            named = {"address": str(name), "role": role, "state": "unreachable", "reason": reason}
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
