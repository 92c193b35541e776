"""The little that our own commands ask of a router."""

import http.client
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from kvtransfer.errors import ConfigError, KVTransferError, PeerUnavailableError
from kvtransfer.rpc.trust import Address

_STATE_TIMEOUT = 5
_ANSWER_TIMEOUT = 600


class RouterClient:
    """On http.client, which unlike urllib never sends a local request to a proxy."""

    def __init__(self, address: Address, api_key: str | None = None) -> None:
        loopback = "::1" if ":" in address.host else "127.0.0.1"
        self._address = Address(loopback, address.port) if address.is_wildcard else address
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    @property
    def url(self) -> str:
        return f"http://{self._address}"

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
        host, port = self._address.host, self._address.port
        try:
            with closing(http.client.HTTPConnection(host, port, timeout)) as connection:
                connection.request(method, path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    kind = ConfigError if response.status == 400 else KVTransferError
                    raise kind(json.load(response)["error"]["message"])
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise PeerUnavailableError(f"the router at {self.url} is silent: {error}") from error
