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
from kvtransfer_services.router.siblings import Siblings


class WorkerName(BaseModel):
    """A worker's address as /cluster shows it, or the name under which workers are listed."""

    model_config = {"extra": "forbid"}

    address: str = Field(max_length=1024)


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


def admin_routes(fleet: Fleet, settings: RouterSettings, siblings: Siblings) -> APIRouter:
    """Each answers with the addresses of the workers that it has changed."""
    routes = APIRouter(prefix="/workers", route_class=_AdminRoute)

    @siblings.share
    async def apply(action: str, address: str, role: str) -> list[str]:
        target = Target.parse(address.strip().lower())
        if action == "add":
            if bool(target.scheme) != settings.drives_servers:
                kind = "an embedded worker's address" if target.scheme else "an engine's URL"
                raise ConfigError(f"this router takes only {kind}")
            settings.check_server(target, fleet.listed)
            changed = await fleet.add(role, target)
        elif action == "remove":
            changed = await fleet.remove(target)
        else:
            changed = fleet.drain(target) if action == "drain" else fleet.change_role(target, role)
        return list(map(str, changed))

    async def change(action: str, address: str, role: str = "") -> Response:
        if not (changed := max(await apply(action, address, role), key=len)):
            raise ConfigError("no worker has that address; see /cluster")
        return JSONResponse({"workers": changed})

    @routes.post("/add")
    async def add(body: WorkerRole) -> Response:
        """List a worker, or take back one that was drained or removed."""
        return await change("add", body.address, body.role)

    @routes.post("/drain")
    async def drain(body: WorkerName) -> Response:
        """Give a worker no new requests. It stays listed, and keeps its stored responses."""
        return await change("drain", body.address)

    @routes.post("/remove")
    async def remove(body: WorkerName) -> Response:
        """Drain a worker, and forget it once its requests have ended."""
        return await change("remove", body.address)

    @routes.post("/role")
    async def role(body: WorkerRole) -> Response:
        """Give a worker that can take both roles the other one. Its requests go on."""
        return await change("role", body.address, body.role)

    return routes
