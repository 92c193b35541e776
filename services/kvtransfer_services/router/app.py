"""Puts a router together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router.backends.vllm.routes import routes as vllm_routes
from kvtransfer_services.router.choice import Chooser
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.http.errors import ErrorBody, response_to
from kvtransfer_services.router.http.guard import Guard
from kvtransfer_services.router.http.responses import Answers, Json
from kvtransfer_services.router.openai.generation import Generator
from kvtransfer_services.router.openai.routes import routes as embedded_routes
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.journal import Journal
from kvtransfer_services.router.status.routes import routes as operator_routes


def create_app(settings: RouterSettings, answers: Answers) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    fleet = Fleet(settings, checkpoint.config)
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
    app.add_middleware(Journal, metrics=chooser.metrics)
    if settings.drives_vllm:
        openai = vllm_routes(chooser, answers)
    else:
        generator = Generator(Tokenizer(checkpoint), chooser)
        openai = embedded_routes(settings.names, generator, answers)
    errors: dict[int | str, Json] = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}
    app.include_router(openai, prefix="/v1", responses=errors)
    app.include_router(operator_routes(chooser))
    return app
