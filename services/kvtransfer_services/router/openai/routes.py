"""The OpenAI routes in front of embedded workers, for which the router reads and writes text."""

import time
from collections.abc import Sequence
from contextlib import aclosing

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.http.body import BodyRoute
from kvtransfer_services.router.http.errors import UnknownModelError
from kvtransfer_services.router.http.responses import Answer, AnswerResponse, Answers, Json, event
from kvtransfer_services.router.openai.generation import Generator
from kvtransfer_services.router.openai.replies import ChatReply, CompletionReply, Reply
from kvtransfer_services.router.openai.schema import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)


def routes(names: Sequence[str], generator: Generator, answers: Answers) -> APIRouter:
    routes = APIRouter()
    card = {"object": "model", "created": int(time.time()), "owned_by": "kvtransfer"}
    cards = {name: {"id": name} | card for name in names}

    def check_model(asked: str | None) -> None:
        if asked is not None and asked not in cards:
            raise UnknownModelError(asked, names)

    async def answer(request: GenerationRequest, kind: type[Reply]) -> Answer:
        check_model(request.model)
        request_id = REQUEST_ID.get()
        orders = await generator.orders(request, request_id)
        reply = kind(request_id, names[0], generator.tokenizer, request, orders)
        if not request.stream:
            yield JSONResponse(reply.whole(await generator.whole(request, orders)))
            return
        async with aclosing(generator.run(request, orders, Affinity())) as deltas:
            async for delta in deltas:
                yield b"".join(map(event, reply.chunks(delta)))

    async def completions(request: CompletionRequest) -> Response:
        return AnswerResponse(answers, answer(request, CompletionReply))

    async def chat_completions(request: ChatRequest) -> Response:
        return AnswerResponse(answers, answer(request, ChatReply))

    for path, endpoint in (("/completions", completions), ("/chat/completions", chat_completions)):
        routes.add_api_route(path, endpoint, methods=["POST"], route_class_override=BodyRoute)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @routes.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        return cards[name]

    return routes
