"""The OpenAI routes in front of vLLM workers."""

from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.vllm.backend import Relay
from kvtransfer_services.router.backends.vllm.hints import Hints
from kvtransfer_services.router.backends.vllm.request import Asked
from kvtransfer_services.router.choice import Chooser
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.http.body import json_object
from kvtransfer_services.router.http.errors import UnknownModelError
from kvtransfer_services.router.http.limits import check_choices
from kvtransfer_services.router.http.responses import Answer, AnswerResponse, Answers, Json

_HEADERS = (
    "Authorization",
    "X-Request-Id",
    "X-Session-ID",
    "X-Vllm-Priority",
    "traceparent",
    "tracestate",
)


def routes(chooser: Chooser, answers: Answers) -> APIRouter:
    routes, hints = APIRouter(), Hints(chooser)

    async def answer(asked: Asked) -> Answer:
        trip = await chooser.begin(await hints.order(asked), Affinity())
        async with aclosing(Relay(chooser, trip, asked).answer()) as parts:
            async for part in parts:
                yield part

    @routes.post("/completions")
    @routes.post("/chat/completions")
    async def generate(request: Request) -> Response:
        """The body is vLLM's."""
        body, headers = await json_object(request), _passed_on(request)
        if "request_id" not in body:  # vLLM puts its prefix back, so its log has the id of ours.
            headers.setdefault("X-Request-Id", REQUEST_ID.get().partition("-")[2])
        asked = Asked(request.scope["path"], body, headers)
        check_choices(len(asked.prompts), asked.number("n") or 1)
        return AnswerResponse(answers, answer(asked))

    @routes.get("/models")
    async def models(request: Request) -> Json:
        return await hints.models(_passed_on(request))

    @routes.get("/models/{name:path}")
    async def one_model(name: str, request: Request) -> Json:
        cards: dict[str, Json] = {card["id"]: card for card in (await models(request))["data"]}
        if name not in cards:
            raise UnknownModelError(name, list(cards))
        return cards[name]

    return routes


def _passed_on(request: Request) -> dict[str, str]:
    given = ((name, request.headers.get(name, "")) for name in _HEADERS)
    return {name: text for name, text in given if text and text.isascii() and text.isprintable()}
