"""The two routes that list the models."""

from collections.abc import Awaitable, Callable, Collection

from fastapi import APIRouter, Request

from kvtransfer_services.router.http.responses import MAX_QUOTED, ApiError, ErrorBody, Json

ERRORS: dict[int | str, Json] = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}


def model_routes(models: Callable[[Request], Awaitable[Json]]) -> APIRouter:
    routes = APIRouter(prefix="/v1", responses=ERRORS)
    routes.add_api_route("/models", models)

    @routes.get("/models/{name:path}")
    async def one_model(name: str, request: Request) -> Json:
        cards: dict[str, Json] = {card["id"]: card for card in (await models(request))["data"]}
        check_model(name, cards)
        return cards[name]

    return routes


def check_model(name: str | None, served: Collection[str]) -> None:
    if name is not None and name not in served:
        names = " or ".join(map(repr, served))
        message = f"the model {name[:MAX_QUOTED]!r} is not served here; ask for {names}"
        raise ApiError(404, message, "model_not_found", "model")
