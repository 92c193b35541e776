"""The OpenAI routes, in front of embedded workers or of vLLM and SGLang workers."""

import time
from collections.abc import Awaitable, Callable, Collection

from fastapi import APIRouter, Request, Response

from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.servers.request import RequestEstimator, ServerRequest
from kvtransfer_services.router.backends.servers.sglang import SglangBackend
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.http.requests import BodyRoute, json_object, safe_headers
from kvtransfer_services.router.http.responses import (
    MAX_QUOTED,
    AnswerResponse,
    ApiError,
    Emit,
    ErrorBody,
    Json,
)
from kvtransfer_services.router.openai.generation import Generation
from kvtransfer_services.router.openai.schema import ChatRequest, CompletionRequest, check_choices
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.scheduling.admission import GroupAffinity

_TRACE_HEADERS = ("X-Request-Id", "traceparent", "tracestate")
_SERVER_HEADERS = ("Authorization", "X-Session-ID", "X-Vllm-Priority", *_TRACE_HEADERS)


def embedded_routes(dispatcher: Dispatcher, tokenizer: Tokenizer) -> APIRouter:
    """Build routes that check each body against our schema."""
    names = dispatcher.settings.names
    card = {"object": "model", "created": int(time.time()), "owned_by": "kvtransfer"}

    async def models(request: Request) -> Json:
        return {"object": "list", "data": [{"id": name} | card for name in dict.fromkeys(names)]}

    def respond(body: CompletionRequest | ChatRequest) -> Response:
        if body.model is not None:
            _check_model(body.model, names)
        return AnswerResponse(Generation(dispatcher, tokenizer, body).answer)

    routes = _model_routes(models)
    routes.route_class = BodyRoute

    @routes.post("/completions")
    async def completions(body: CompletionRequest) -> Response:
        return respond(body)

    @routes.post("/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        return respond(body)

    return routes


def server_routes(dispatcher: Dispatcher) -> APIRouter:
    """Build routes that pass each body on, for the engine to check."""
    estimator = RequestEstimator(dispatcher.fleet, dispatcher.settings)

    async def models(request: Request) -> Json:
        return await estimator.models(safe_headers(request.headers, _SERVER_HEADERS))

    routes = _model_routes(models)

    @routes.post("/completions")
    @routes.post("/chat/completions")
    async def generate(request: Request) -> Response:
        """The body is the engine's."""
        fields, headers = await json_object(request), safe_headers(request.headers, _SERVER_HEADERS)
        if "request_id" not in fields:  # vLLM puts its prefix back, so its log has our id.
            headers.setdefault("X-Request-Id", REQUEST_ID.get().partition("-")[2])
        body = ServerRequest(request.scope["path"], fields, headers)
        check_choices(len(body.prompts), body.number("n") or 1)

        async def answer(emit: Emit) -> None:
            estimate = await estimator.estimate(body)
            backend = SglangBackend(estimate, body, emit, dispatcher.settings)
            await dispatcher.dispatch(backend, GroupAffinity())

        return AnswerResponse(answer)

    return routes


def _model_routes(models: Callable[[Request], Awaitable[Json]]) -> APIRouter:
    """Start the routes under /v1 with the two that list the models."""
    errors: dict[int | str, Json] = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}
    routes = APIRouter(prefix="/v1", responses=errors)
    routes.add_api_route("/models", models)

    @routes.get("/models/{name:path}")
    async def one_model(name: str, request: Request) -> Json:
        cards: dict[str, Json] = {card["id"]: card for card in (await models(request))["data"]}
        _check_model(name, cards)
        return cards[name]

    return routes


def _check_model(name: str, served: Collection[str]) -> None:
    if name not in served:
        names = " or ".join(map(repr, served))
        message = f"the model {name[:MAX_QUOTED]!r} is not served here; ask for {names}"
        raise ApiError(404, message, "model_not_found", "model")
