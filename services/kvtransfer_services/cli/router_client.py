"""The HTTP client through which our own commands talk to a router."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import httpx

from kvtransfer.errors import ConfigError, KVTransferError, PeerUnavailableError
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.http.tls import client_context

_STATE_TIMEOUT = 5
_ANSWER_TIMEOUT = 600


class RouterClient:
    """Reads a router's state and streams its completions. It never goes through a proxy."""

    def __init__(
        self, address: Address, api_key: str | None, trust: Trust, tls: ssl.SSLContext | None
    ) -> None:
        if address.is_wildcard:
            address = Address("::1" if ":" in address.host else "127.0.0.1", address.port)
        self.url = f"{'https' if tls else 'http'}://{address}"
        self._key, self._trust, self._tls = api_key, trust, tls

    @classmethod
    def at(cls, url: str, api_key: str | None, trust: Trust) -> Self:
        """Make a client for a URL as a user has typed it."""
        try:
            target = Target.parse(url.lower() if "://" in url else f"http://{url}")
        except ConfigError:
            raise ConfigError(
                "the router's URL must be http://HOST:PORT or https://HOST:PORT"
            ) from None
        tls = client_context(trust) if target.scheme == "https" else None
        return cls(target.address, api_key, trust, tls)

    def post(self, path: str, body: Mapping[str, object]) -> dict[str, Any]:
        with self._call("POST", path, json=body, timeout=_STATE_TIMEOUT) as response:
            return dict(json.loads(response.read()))

    def get(self, path: str) -> dict[str, Any]:
        with self._call("GET", path, timeout=_STATE_TIMEOUT) as response:
            return dict(json.loads(response.read()))

    def workers(self) -> list[dict[str, Any]]:
        return list(self.get("/cluster")["workers"])

    def complete(self, path: str, body: Mapping[str, object]) -> Iterator[dict[str, Any]]:
        """Yield the chunks of a streamed completion."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._call("POST", path, json=streamed, timeout=_ANSWER_TIMEOUT) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise KVTransferError(chunk["error"]["message"])
                    yield chunk

    @contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        if bearer := next(iter(() if path.startswith("/v1/") else self._trust.tokens), self._key):
            options["headers"] = {"Authorization": f"Bearer {bearer}"}
        options |= {"trust_env": False, "verify": self._tls or False}  # False is for plain HTTP.
        try:
            with httpx.stream(method, self.url + path, **options) as response:
                if response.status_code == 401:
                    raise ConfigError(
                        f"the router at {self.url} needs its cluster token, in KVTRANSFER_TOKEN or "
                        "--token-file, or if it has none, its --api-key"
                    )
                if response.status_code != 200:
                    kind = ConfigError if response.status_code in (400, 403) else KVTransferError
                    raise kind(json.loads(response.read())["error"]["message"])
                yield response
        except httpx.TransportError as error:
            raise PeerUnavailableError(f"the router at {self.url} is silent: {error}") from error
        except (ValueError, LookupError, TypeError, httpx.HTTPError):
            raise KVTransferError(f"what answers at {self.url} is not our router") from None
