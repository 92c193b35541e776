"""The little that our own commands ask of a router."""

import http.client
import json
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from kvtransfer.errors import ConfigError, KVTransferError, PeerUnavailableError
from kvtransfer.rpc.trust import Address
from kvtransfer_services.router.settings import RouterSettings

_STATE_TIMEOUT = 5
_ANSWER_TIMEOUT = 600


class RouterClient:
    """On http.client, which unlike urllib never sends a local request to a proxy."""

    def __init__(self, address: Address, settings: RouterSettings) -> None:
        loopback = "::1" if ":" in address.host else "127.0.0.1"
        self._address = Address(loopback, address.port) if address.is_wildcard else address
        self._key, self._trust, self._tls = settings.api_key, settings.trust, None
        if settings.ssl_certfile:
            # It is our own router, so it is known by its very certificate, whatever that names.
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._tls.check_hostname = False
            self._tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            with suppress(OSError):  # The router says what is wrong with the file.
                self._tls.load_verify_locations(os.path.expanduser(settings.ssl_certfile))

    @property
    def url(self) -> str:
        return f"{'https' if self._tls else 'http'}://{self._address}"

    def workers(self) -> list[dict[str, Any]]:
        with self._call("GET", "/cluster", None, _STATE_TIMEOUT) as response:
            return list(json.load(response)["workers"])

    def complete(self, path: str, body: Mapping[str, object]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed completion."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._call("POST", path, json.dumps(streamed), _ANSWER_TIMEOUT) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise KVTransferError(chunk["error"]["message"])
                    yield chunk

    @contextmanager
    def _call(
        self, method: str, path: str, body: str | None, timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        host, port, headers = self._address.host, self._address.port, {}
        if bearer := next(iter(self._trust.tokens if path == "/cluster" else ()), self._key):
            headers["Authorization"] = f"Bearer {bearer}"
        connection = http.client.HTTPConnection(host, port, timeout)
        if self._tls:
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
        try:
            with closing(connection):
                connection.request(
                    method, path, body, headers | {"Content-Type": "application/json"}
                )
                response = connection.getresponse()
                if response.status != 200:
                    kind = ConfigError if response.status == 400 else KVTransferError
                    raise kind(json.load(response)["error"]["message"])
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise PeerUnavailableError(f"the router at {self.url} is silent: {error}") from error
