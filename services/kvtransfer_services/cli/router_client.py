"""The little that our own commands ask of a router."""

import http.client
import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from kvtransfer.errors import ConfigError, KVTransferError, PeerUnavailableError
from kvtransfer.rpc.trust import Address, Trust

_STATE_TIMEOUT = 5
_ANSWER_TIMEOUT = 600


class RouterClient:
    """On http.client, which unlike urllib never sends a local request to a proxy."""

    def __init__(
        self, address: Address, api_key: str | None, trust: Trust, tls: ssl.SSLContext | None
    ) -> None:
        loopback = "::1" if ":" in address.host else "127.0.0.1"
        self._address = Address(loopback, address.port) if address.is_wildcard else address
        self._key, self._trust, self._tls = api_key, trust, tls

    @property
    def url(self) -> str:
        return f"{'https' if self._tls else 'http'}://{self._address}"

    def get(self, path: str) -> dict[str, Any]:
        with self._call("GET", path, None, _STATE_TIMEOUT) as response:
            return dict(json.load(response))

    def workers(self) -> list[dict[str, Any]]:
        return list(self.get("/cluster")["workers"])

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
        if bearer := next(iter(() if path.startswith("/v1/") else self._trust.tokens), self._key):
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
                if response.status == 401:
                    raise ConfigError(
                        f"the router at {self.url} needs its cluster token, in KVTRANSFER_TOKEN or "
                        "--token-file, or if it has none, its --api-key"
                    )
                if response.status != 200:
                    kind = ConfigError if response.status == 400 else KVTransferError
                    raise kind(json.load(response)["error"]["message"])
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise PeerUnavailableError(f"the router at {self.url} is silent: {error}") from error
        except (ValueError, LookupError, TypeError):
            raise KVTransferError(f"what answers at {self.url} is not our router") from None
