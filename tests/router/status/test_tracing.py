"""The router's spans, as a receiver of OTLP gets them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.cluster import reserved_port
from tests.waiting import wait_until

TRACE, CLIENT_SPAN = "ab" * 16, "cd" * 8
CLIENT = {"traceparent": f"00-{TRACE}-{CLIENT_SPAN}-01"}


@contextmanager
def receiver():
    """Its URL, and the spans that it has got."""
    spans = []

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
            spans.extend(span for scope in scopes for span in scope.spans)
            return otlp.ExportTraceServiceResponse()

    otlp_grpc.add_TraceServiceServicer_to_server(
        Service(), server := grpc.server(ThreadPoolExecutor())
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", spans
    finally:
        server.stop(0)


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")


@pytest.mark.parametrize("engine", ["worker", "vllm"])
def test_a_request_is_one_trace_between_its_clients_and_its_engines(stage, engine):
    url, spans = stage.enter_context(receiver())
    workers = {role: getattr(stage, engine)(role) for role in ("prefill", "decode")}
    router = stage.router(*workers.values(), otlp_traces_endpoint=url)
    assert router.http.post(
        "/v1/completions", json={"prompt": "private"}, headers=CLIENT
    ).is_success
    wait_until(lambda: len(spans) == 6)
    names = {span.span_id.hex(): span.name for span in spans} | {CLIENT_SPAN: "client"}
    root = "POST /v1/completions"
    assert {span.name: names[span.parent_span_id.hex()] for span in spans} == {
        root: "client",
        "pull": "decode",
    } | dict.fromkeys(["queue", "choice", "prefill", "decode"], root)
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert ("private" in str(spans), "zmq" in str(spans)) == (False, True)
    for role, worker in workers.items() if engine == "vllm" else ():
        _, trace, parent, _ = worker.headers[0]["traceparent"].split("-")
        assert (trace, names[parent]) == (TRACE, role)


def test_a_dead_collector_fails_no_request_and_is_named_once(stage, caplog):
    url = f"http://127.0.0.1:{stage.enter_context(reserved_port())}"
    router = stage.router(stage.worker("decode"), otlp_traces_endpoint=url)
    wait_until(lambda: router.complete("a") and "traces may be lost" in caplog.text)
    assert all(router.complete("a") for _ in range(20))
    assert caplog.text.count("traces may be lost") == 1
