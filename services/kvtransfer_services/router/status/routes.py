"""The routes for operators: probes, metrics, the state of the fleet, and the status page."""

import asyncio
import base64
import hashlib
import heapq
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvtransfer_services.router.fleet.fleet import ByRole, Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker
from kvtransfer_services.router.http.responses import Json
from kvtransfer_services.router.siblings import Siblings
from kvtransfer_services.router.status.metrics import RECENT_REQUESTS, ByProcess, RouterMetrics

_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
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
_UNKNOWN = ("calls", "engine", "requests", "fingerprint", "indexed_blocks", *_COUNTERS)
"""The fields that are null for a name that does not resolve."""


def status_routes(
    model: str, fleet: Fleet, metrics: RouterMetrics, siblings: Siblings
) -> APIRouter:
    routes, (page, policy) = APIRouter(), _status_page()

    @siblings.share
    async def measured() -> str:
        return generate_latest(metrics.registry).decode()

    @siblings.share
    async def recent() -> list[Json]:
        return [record.to_json() for record in metrics.recent]

    @routes.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> Response:
        if fleet.is_ready:
            return JSONResponse({"status": "ready"})
        missing = [role for role in fleet.roles if not fleet.ready[role]]
        return JSONResponse({"status": "waiting", "waiting_for": missing}, 503)

    @routes.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        texts = await measured()
        text = generate_latest(ByProcess(texts)) if len(texts) > 1 else texts[0]
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @routes.get("/cluster")
    async def cluster() -> Json:
        await asyncio.gather(*map(fleet.refresh, fleet.workers))
        rows = list(map(_row, fleet.workers))  # With the groups, all as of one moment.
        for (role, name), reason in fleet.unresolved.items():
            named = {"address": str(name), "role": role, "state": "unreachable", "reason": reason}
            rows.append(named | dict.fromkeys(_UNKNOWN))
        groups = [_group(fingerprint, group) for fingerprint, group in fleet.groups.items()]
        return {"model": model, "workers": rows, "groups": groups}

    @routes.get("/requests")
    async def requests() -> Json:
        oldest_first = heapq.merge(*await recent(), key=lambda record: -record["age"])
        return {"requests": list(oldest_first)[-RECENT_REQUESTS:]}

    @routes.get("/", response_class=HTMLResponse)
    async def status() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return routes


def _row(worker: RemoteWorker) -> Json:
    info = None if worker.watch_error else worker.info
    return {
        "address": worker.address,
        "role": worker.role,
        "state": worker.state,
        "reason": worker.reason,
        "calls": worker.open_calls,
        "engine": info and worker.engine,
        "requests": info and worker.requests,
        "fingerprint": info and info.layout.model,
        "indexed_blocks": info and len(worker.index),
        **{name: info and getattr(info, name) for name in _COUNTERS},
    }


def _group(fingerprint: str, group: ByRole) -> Json:
    if any(worker.state == "ready" for worker in group["decode"]):
        state, reason = "disaggregated" if group["prefill"] else "decode-only", None
    else:
        first, *_ = *group["prefill"], *group["decode"]
        state, reason = "waiting", first.reason or "no decode worker is ready"
    addresses = {role: [worker.address for worker in group[role]] for role in group}
    return {"fingerprint": fingerprint, "state": state, "reason": reason, **addresses}


def _status_page() -> tuple[str, str]:
    """Build the page with its style and script inside, and a policy that allows no others."""
    folder = files(__package__) / "page"
    page, policy = (folder / "status.html").read_text("utf-8"), _POLICY
    for tag, name in (("style", "status.css"), ("script", "status.js")):
        text = (folder / name).read_text("utf-8")
        page = page.replace(f"</{tag}>", f"{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, policy
