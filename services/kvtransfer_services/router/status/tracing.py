"""One OpenTelemetry trace for each request. It holds times, workers and counts, and no text.

Only a router with --otlp-traces-endpoint imports this module.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvtransfer.errors import ConfigError

if TYPE_CHECKING:
    from kvtransfer_services.router.status.record import RequestRecord

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_FLUSH_SECONDS, _WARNING_SECONDS = 1.0, 60.0
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Sends spans from a thread of its own. If the collector is slow or dead, they are dropped."""

    def __init__(self, endpoint: str) -> None:
        usual = "http/protobuf" if endpoint.endswith("/v1/traces") else "grpc"
        protocol = os.environ.get(_PROTOCOL) or usual
        if protocol not in _EXPORTERS:
            raise ConfigError(f"{_PROTOCOL} is {protocol}; it must be grpc or http/protobuf")
        module = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        # vLLM's docs write grpc://, which the exporter would take for TLS.
        exporter = import_module(module).OTLPSpanExporter(endpoint.replace("grpc://", "http://", 1))
        name = os.environ.get("OTEL_SERVICE_NAME") or "kvtransfer-router"
        resource = Resource.create({"service.name": name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvtransfer")
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [_RareWarning(logging.WARNING)], False

    def start(self, path: str, headers: Mapping[str, str]) -> "RequestTrace":
        return RequestTrace(self._tracer, path, headers)

    def close(self) -> None:
        """Send the last spans, unless that takes long."""
        (flush := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flush.join(_FLUSH_SECONDS)


class _RareWarning(logging.Handler):
    """Logs the library's complaints once a minute, since it makes one for every try."""

    _next = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + _WARNING_SECONDS
            logging.getLogger(__name__).warning("traces may be lost: %s", record.getMessage())


class RequestTrace:
    """A request's spans. Each leg's begins with its call, since the engine's spans name it as their
    parent. The others are written at the end, from the request's record."""

    def __init__(self, tracer: Tracer, path: str, headers: Mapping[str, str]) -> None:
        self._tracer, self._offset = tracer, time.time_ns() - time.monotonic_ns()
        self._root = tracer.start_span(f"POST {path}", _W3C.extract(headers), SpanKind.SERVER)
        self._root.set_attributes({"http.request.method": "POST", "http.route": path})
        self._legs: dict[str, Span] = {}

    def on_leg(self, role: str, address: str) -> None:
        if earlier := self._legs.get(role):
            earlier.end()
        parent, attributes = set_span_in_context(self._root), {"kvtransfer.worker": address}
        self._legs[role] = self._tracer.start_span(role, parent, SpanKind.CLIENT, attributes)

    def on_failure(self, role: str, reason: str) -> None:
        if span := self._legs.pop(role, None):
            span.set_status(StatusCode.ERROR, reason)
            span.end()

    def headers(self, role: str) -> dict[str, str]:
        """Return the headers that join an engine's spans to that leg's, or to the request's."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(self._legs.get(role, self._root)))
        return headers

    def finish(self, record: "RequestRecord") -> None:
        root, ended, handoff = self._root, record.ended, record.handoff
        self._add("queue", root, record.queued, record.had_room or ended, {})
        choices = record.choices.items()
        why = {f"{role}.{name}": value for role, each in choices for name, value in each.items()}
        self._add("choice", root, record.had_room, record.admitted, why | {"alone": record.alone})
        if handoff and handoff.transport and (arrived := record.kv_arrived):
            parent = self._legs.get("decode", root)
            self._add("pull", parent, arrived - handoff.seconds, arrived, vars(handoff))
        for role, span in self._legs.items():
            span.end(self._time(record.prefilled or ended if role == "prefill" else ended))
        counts = {name: getattr(record, name) for name in ("id", "prompt_tokens", "failovers")}
        root.set_attributes(_ours(counts | {"route": handoff and handoff.route}))
        root.set_attribute("http.response.status_code", status := record.status or 0)
        if status >= 500:
            root.set_status(StatusCode.ERROR)
        root.end(self._time(ended))

    def _add(
        self, name: str, parent: Span, start: float | None, end: float | None, facts: dict[str, Any]
    ) -> None:
        if start and end:
            context, began = set_span_in_context(parent), self._time(start)
            span = self._tracer.start_span(name, context, attributes=_ours(facts), start_time=began)
            span.end(self._time(end))

    def _time(self, monotonic: float | None) -> int | None:
        return None if monotonic is None else self._offset + int(monotonic * 1e9)


def _ours(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"kvtransfer.{name}": value for name, value in facts.items() if value is not None}
