"""The routes in front of vLLM and SGLang workers. The engine checks each body."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from fastapi import APIRouter, Request, Response

from kvtransfer import Prompt
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.api.models import model_routes
from kvtransfer_services.router.backends.base import WorkerRequest
from kvtransfer_services.router.backends.servers.batch import SLICE_PROMPTS, Batch
from kvtransfer_services.router.backends.servers.forward import (
    ForwardBackend,
    PlainRequest,
    forward,
    forward_to_any,
    holder_of,
    response_path,
)
from kvtransfer_services.router.backends.servers.request import (
    RequestEstimator,
    ServerRequest,
    without_peers,
)
from kvtransfer_services.router.backends.servers.sglang import SglangBackend
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http import paths
from kvtransfer_services.router.http.requests import (
    CLIENT,
    PlainRoute,
    given_key,
    json_object,
    safe_headers,
    whole_body,
)
from kvtransfer_services.router.http.responses import (
    AnswerResponse,
    ApiError,
    Emit,
    Json,
    dump_request,
)
from kvtransfer_services.router.openai.schema import check_choices
from kvtransfer_services.router.scheduling.admission import GroupAffinity

_HEADERS = ("X-Session-ID", "X-Vllm-Priority", "X-Request-Id", "traceparent", "tracestate")


class ServerRoutes:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._settings = dispatcher, dispatcher.settings
        self._estimator = RequestEstimator(dispatcher.fleet, dispatcher.settings)

    def build(self) -> APIRouter:
        routes, stored = APIRouter(route_class=PlainRoute), f"{paths.RESPONSES}/{{response_id}}"
        table: list[tuple[str, tuple[str, ...], Callable[[Request], Awaitable[Response]]]] = [
            ("POST", tuple(paths.GENERATING), self.generate),
            ("POST", paths.COMPUTING, self.compute),
            ("POST", paths.LIGHT, self.ask),
            ("GET", paths.LIGHT_GETS, self.ask),
            ("GET", (stored,), self.stored_response),
            ("POST", (f"{stored}/cancel",), self.stored_response),
        ]
        for method, served, endpoint in table:
            for path in served:
                routes.add_api_route(path, endpoint, methods=[method])
        routes.include_router(model_routes(self._models))
        return routes

    async def generate(self, request: Request) -> Response:
        """The body is the engine's. It goes through prefill and decode."""
        fields, headers = await json_object(request), self._headers(request)
        if "request_id" not in fields:  # vLLM puts its prefix back, so its log has our id.
            headers.setdefault("X-Request-Id", REQUEST_ID.get().partition("-")[2])
        body = ServerRequest(request.scope["path"], without_peers(fields), headers)
        check_choices(len(body.prompts), body.number("n") or 1)
        return AnswerResponse(partial(self._generate, body))

    async def compute(self, request: Request) -> Response:
        """The body is the engine's. One worker computes it."""
        plain, unknown = await self._plain(request), WorkerRequest("", Prompt(()), None)

        async def answer(emit: Emit) -> None:
            await self._dispatcher.dispatch(ForwardBackend(unknown, plain, emit), GroupAffinity())

        return AnswerResponse(answer)

    async def ask(self, request: Request) -> Response:
        """One worker's API answers."""
        plain = await self._plain(request)
        return AnswerResponse(partial(forward_to_any, self._estimator.workers(), plain))

    async def stored_response(self, request: Request) -> Response:
        """The worker that has the response answers."""
        name, cancels = request.path_params["response_id"], request.method == "POST"
        query = request.scope["query_string"].decode("ascii", "ignore")
        path = response_path(name) + "/cancel" * cancels + f"?{query}" * bool(query)
        plain = PlainRequest(path, b"" if cancels else None, self._headers(request))

        async def answer(emit: Emit) -> None:
            # If none has it, the engine's own words say so.
            worker = await self._holder(name, plain.headers) or self._estimator.workers()[0]
            with Reservation(worker, requests=0):
                await forward(worker, plain, emit)

        return AnswerResponse(answer)

    async def _generate(self, body: ServerRequest, emit: Emit) -> None:
        affinity = GroupAffinity()
        if previous := body.previous_response:
            affinity.holder = await self._holder(previous, body.headers)

        async def serve(body: ServerRequest, emit: Emit, is_first: bool) -> None:
            estimate = await self._estimator.estimate(body, affinity.holder)
            backend = SglangBackend(estimate, body, emit, self._settings)
            await self._dispatcher.dispatch(backend, affinity, is_first=is_first)

        if len(body.prompts) > SLICE_PROMPTS and body.can_slice:
            await Batch(body, emit).answer(serve)
        else:
            await serve(body, emit, is_first=True)

    async def _holder(self, response_id: str, headers: Mapping[str, str]) -> RemoteWorker | None:
        fleet, timeout = self._dispatcher.fleet, self._settings.peer_timeout
        return await holder_of(response_id, fleet, headers, timeout)

    async def _models(self, request: Request) -> Json:
        return await self._estimator.models(self._headers(request))

    async def _plain(self, request: Request) -> PlainRequest:
        path, headers = request.scope["path"], self._headers(request)
        if request.method == "GET":
            return PlainRequest(path, None, headers)
        if path not in paths.UPLOADS:
            return PlainRequest(
                path, dump_request(without_peers(await json_object(request))), headers
            )
        # A web page can post a form to a router on its visitor's machine, without asking.
        kind = request.headers.get("Content-Type", "")
        if "Origin" in request.headers or not kind.lower().startswith("multipart/form-data"):
            raise ApiError(400, "the body must be multipart/form-data, and not from a web page")
        if b"_transfer_params" in (form := await whole_body(request)):
            raise ApiError(
                400, "kv_transfer_params and ec_transfer_params cannot be set; omit them"
            )
        return PlainRequest(path, form, headers | safe_headers(request.headers, ["Content-Type"]))

    def _headers(self, request: Request) -> dict[str, str]:
        """Pick the headers for a worker. It gets --api-key, or without that the client's key."""
        key = self._settings.api_key or CLIENT.get()[0] or given_key(request.headers)
        bearer = {"Authorization": f"Bearer {key}"} if key else {}
        return safe_headers(request.headers, _HEADERS) | safe_headers(bearer, bearer)
