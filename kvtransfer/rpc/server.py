"""A threaded gRPC server with the cluster token, TLS, typed errors, health and reflection."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvtransfer.errors import ConfigError, KVTransferError, UnauthenticatedError
from kvtransfer.rpc import tracing
from kvtransfer.rpc.status import abort
from kvtransfer.rpc.trust import Address, Trust

THREADS = 1024
"""The most calls at once. Each holds a thread, and threads are started as needed."""
MAX_REQUEST_BYTES = 16 << 20
"""The largest request. A prompt's tokens take up to three bytes each."""
MAX_CONNECTIONS = 4096

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second daemon would quietly share a busy port.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.server_handshake_timeout_ms", 8000),
    ("grpc.http2.max_ping_strikes", 0),
    # Pings end the streams of a frozen client, and so free what they hold.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
]


@dataclass(frozen=True)
class Service:
    """A gRPC service. For each rpc, `servicer` has a method that may raise our own errors."""

    descriptor: ServiceDescriptor
    servicer: object


def check_port(address: Address, trust: Trust) -> None:
    """Raise a ConfigError unless we may, and can, listen there."""
    trust.check_bind(address)
    try:
        numeric = address.resolved()
        with socket.socket(numeric.family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((numeric.host, address.port))
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(
            f"cannot listen on {address}: {cause}; choose another host or port"
        ) from error


def server_credentials(trust: Trust) -> grpc.ServerCredentials | None:
    if trust.certificates is None:
        return None
    chain, key, authority = trust.certificates
    if not (chain and key):
        raise ConfigError("to listen with TLS, give --tls-cert and --tls-key")
    clients = authority if trust.tls_mutual else None
    return grpc.ssl_server_credentials([(key, chain)], clients, trust.tls_mutual)


class _TokenInterceptor(grpc.ServerInterceptor):
    """Refuses a call without the cluster token by its headers, before any message is read."""

    def __init__(self, trust: Trust, status: health.HealthServicer) -> None:
        self._trust, self._status = trust, status

    def intercept_service(self, continuation: Any, call: grpc.HandlerCallDetails) -> Any:
        header = str(dict(call.invocation_metadata).get("authorization", ""))
        bearer = header.removeprefix("Bearer ")
        if self._trust.accepts(bearer) or self._trust.accepts(bearer, call.method):
            return continuation(call)
        # As streams, so that no thread waits for a message that may be huge, or never come.
        if call.method == f"/{health.SERVICE_NAME}/Check":
            return grpc.stream_unary_rpc_method_handler(self._check)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _check(self, requests: object, context: grpc.ServicerContext) -> Any:
        return self._status.Check(health_pb2.HealthCheckRequest(), context).SerializeToString()

    def _refuse(self, requests: object, context: grpc.ServicerContext) -> NoReturn:
        message = "the cluster token is missing or wrong; give both sides one KVTRANSFER_TOKEN"
        abort(context, UnauthenticatedError(message))


def _trace(context: grpc.ServicerContext) -> None:
    tracing.adopt(str(dict(context.invocation_metadata()).get(tracing.HEADER, "")))


class Server:
    def __init__(self, listen: Address, trust: Trust, services: list[Service]) -> None:
        check_port(listen, trust)  # gRPC's own error would not say why.
        credentials = server_credentials(trust)
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="kvtransfer-rpc")
        self._health = health.HealthServicer()
        self._server = grpc.server(
            self._threads,
            interceptors=[_TokenInterceptor(trust, self._health)],
            options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS)],
            maximum_concurrent_rpcs=THREADS,
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [service.descriptor.full_name for service in services]
        for name, service in zip(names, services, strict=True):
            handlers = {
                method.name: self._handler(method, getattr(service.servicer, method.name))
                for method in service.descriptor.methods
            }
            generic = grpc.method_handlers_generic_handler(name, handlers)
            self._server.add_generic_rpc_handlers([generic])
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)
        try:
            if credentials is None:
                self.port = self._server.add_insecure_port(str(listen))
            else:
                self.port = self._server.add_secure_port(str(listen), credentials)
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {listen}; choose another port") from error

    def start(self) -> None:
        self._server.start()

    def drain(self) -> None:
        """Health checks fail from now on. Calls are still served."""
        self._health.enter_graceful_shutdown()

    def stop(self) -> None:
        self.drain()
        self._server.stop(grace=0.2).wait(5)
        self._threads.shutdown(wait=False)

    def _handler(
        self, method: MethodDescriptor, serve: Callable[[Any, grpc.ServicerContext], Any]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        def unary(request: Any, context: grpc.ServicerContext) -> Any:
            _trace(context)
            try:
                return serve(request, context)
            except KVTransferError as error:
                abort(context, error)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            _trace(context)
            try:
                yield from serve(request, context)
            except KVTransferError as error:
                abort(context, error)

        parse = message_factory.GetMessageClass(method.input_type).FromString
        write = message_factory.GetMessageClass(method.output_type).SerializeToString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, parse, write)
        return grpc.unary_unary_rpc_method_handler(unary, parse, write)
