"""The routes that change a router's fleet. They always need the cluster token."""

from collections.abc import Callable, Coroutine
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from kvtransfer.errors import ConfigError
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.http.requests import BodyRoute
from kvtransfer_services.router.http.responses import ApiError
from kvtransfer_services.router.settings import RouterSettings


class WorkerName(BaseModel):
    """A worker's address as /cluster shows it, or the name under which workers are listed."""

    model_config = {"extra": "forbid"}

    address: str = Field(max_length=1024)

    @property
    def target(self) -> Target:
        return Target.parse(self.address.strip().lower())


class WorkerRole(WorkerName):
    role: Literal["prefill", "decode"]


class _AdminRoute(BodyRoute):
    """Tells an operator what is wrong with a change. A client is never shown such an error."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except ConfigError as error:
                raise ApiError(400, str(error), param="address") from None

        return handle


def admin_routes(fleet: Fleet, settings: RouterSettings) -> APIRouter:
    """Each answers with the addresses of the workers that it has changed."""
    routes = APIRouter(prefix="/workers", route_class=_AdminRoute)

    @routes.post("/add")
    async def add(body: WorkerRole) -> Response:
        """List a worker, or take back one that was drained or removed."""
        if bool(body.target.scheme) != settings.drives_servers:
            kind = (
                "an engine's URL" if settings.drives_servers else "an embedded worker's host:port"
            )
            raise ConfigError(f"this router takes only {kind}")
        settings.check_server(body.target, fleet.listed)
        return _changed(await fleet.add(body.role, body.target))

    @routes.post("/drain")
    async def drain(body: WorkerName) -> Response:
        """Give a worker no new requests. It stays listed, and keeps its stored responses."""
        return _changed(fleet.drain(body.target))

    @routes.post("/remove")
    async def remove(body: WorkerName) -> Response:
        """Drain a worker, and forget it once its requests have ended."""
        return _changed(await fleet.remove(body.target))

    @routes.post("/role")
    async def role(body: WorkerRole) -> Response:
        """Give a worker that can take both roles the other one. Its requests go on."""
        return _changed(fleet.change_role(body.target, body.role))

    return routes


def _changed(targets: list[Target]) -> Response:
    if not targets:
        raise ConfigError("no worker has that address; see /cluster")
    return JSONResponse({"workers": list(map(str, targets))})
