"""The routes in front of embedded workers. Each checks its body against our schema."""

import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from kvtransfer_services.router.api.messages import CountRequest, MessageBuilder, MessagesRequest
from kvtransfer_services.router.api.models import ERRORS, check_model, model_routes
from kvtransfer_services.router.api.responses import ResponseBuilder, ResponsesRequest
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.http import limits, paths
from kvtransfer_services.router.http.requests import BodyRoute
from kvtransfer_services.router.http.responses import (
    AnswerResponse,
    ApiError,
    ErrorBody,
    FieldError,
    Json,
    MessagesErrorBody,
)
from kvtransfer_services.router.openai.generation import Builder, Generation, check_ids, off_loop
from kvtransfer_services.router.openai.replies import ReplyBuilder
from kvtransfer_services.router.openai.schema import (
    ChatMessage,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Many,
    StrictModel,
    Text,
    Token,
)
from kvtransfer_services.router.openai.tokenizer import Tokenizer, TooLongError

_ANTHROPIC: dict[int | str, Json] = {status: {"model": MessagesErrorBody} for status in ERRORS}


class TokenizeRequest(StrictModel):
    """The body of /tokenize: a text or a chat."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "return_token_strs": [False],
        "tools": [[]],
    }

    model: Text | None = None
    prompt: Text | None = None
    messages: Many[ChatMessage] = Field(default=[])
    add_special_tokens: bool | None = None


class DetokenizeRequest(StrictModel):
    model: Text | None = None
    tokens: Many[Token]


def embedded_routes(dispatcher: Dispatcher, tokenizer: Tokenizer) -> APIRouter:
    names, routes = dispatcher.settings.names, APIRouter(route_class=BodyRoute, responses=ERRORS)

    def respond(body: GenerationRequest, builder: Builder = ReplyBuilder) -> Response:
        check_model(body.model, names)
        return AnswerResponse(Generation(dispatcher, tokenizer, body, builder).answer)

    @routes.post(paths.COMPLETIONS)
    async def completions(body: CompletionRequest) -> Response:
        return respond(body)

    @routes.post(paths.CHAT)
    async def chat_completions(body: ChatRequest) -> Response:
        return respond(body)

    @routes.post(paths.RESPONSES)
    async def responses(body: ResponsesRequest) -> Response:
        return respond(body.as_chat(), lambda model, *rest: ResponseBuilder(model, body, *rest))

    @routes.post(paths.MESSAGES, responses=_ANTHROPIC)
    async def messages(body: MessagesRequest) -> Response:
        return respond(body.as_chat(), MessageBuilder)

    @routes.post(paths.COUNT_TOKENS, responses=_ANTHROPIC)
    async def count_tokens(body: CountRequest) -> Response:
        return JSONResponse({"input_tokens": len(await encode(body.as_chat()))})

    @routes.post(paths.TOKENIZE)
    async def tokenize(body: TokenizeRequest) -> Response:
        if (body.prompt is None) == (not body.messages):
            raise FieldError("prompt", "give either prompt or messages")
        if body.prompt is None and body.add_special_tokens:
            raise FieldError("add_special_tokens", "a chat's template writes its special tokens")
        limit, special = dispatcher.fleet.max_model_len, body.add_special_tokens is not False
        if body.prompt is None:
            tokens = await encode(ChatRequest(model=body.model, messages=body.messages))
        else:
            tokens = await encode(CompletionRequest(model=body.model, prompt=body.prompt), special)
        return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    @routes.post(paths.DETOKENIZE)
    async def detokenize(body: DetokenizeRequest) -> Response:
        check_model(body.model, names)
        check_ids(tokenizer, "tokens", body.tokens)
        text = await off_loop(
            body, len(body.tokens), lambda b: tokenizer.decode(b.tokens, special=True)
        )
        return JSONResponse({"prompt": text})

    async def encode(body: GenerationRequest, special: bool = True) -> list[int]:
        def work(body: GenerationRequest) -> list[int]:
            if isinstance(body, ChatRequest):
                return next(body.tokenize(tokenizer, limits.MAX_VALUES))
            return tokenizer.encode(str(body.prompt), limits.MAX_VALUES, add_special_tokens=special)

        check_model(body.model, names)
        try:
            return await off_loop(body, body.characters, work)
        except TooLongError:
            raise FieldError(body.PROMPT_FIELD, f"it has over {limits.MAX_VALUES} tokens") from None

    routes.include_router(_other_routes(names))
    return routes


def _other_routes(names: Sequence[str]) -> APIRouter:
    """Build the routes that list the model, and those that name what embedded workers lack."""
    card = {"object": "model", "created": int(time.time()), "owned_by": "kvtransfer"}

    async def models(request: Request) -> Json:
        return {"object": "list", "data": [{"id": name} | card for name in dict.fromkeys(names)]}

    async def lacking(request: Request) -> ErrorBody:
        path = request.scope["route"].path
        what = "store no response" if "{" in path else f"do not serve {path}"
        raise ApiError(404, f"embedded workers {what}; use vLLM workers", "unsupported_route")

    routes, stored = APIRouter(), f"{paths.RESPONSES}/{{response_id}}"
    routes.include_router(model_routes(models))
    served = paths.TOKENIZE, paths.DETOKENIZE, paths.COUNT_TOKENS
    for path in (*paths.COMPUTING, *paths.LIGHT, *paths.LIGHT_GETS, stored, f"{stored}/cancel"):
        if path not in served:
            routes.add_api_route(path, lacking, methods=["GET", "POST"], include_in_schema=False)
    return routes
