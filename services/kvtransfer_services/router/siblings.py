"""Several routers behind one port, each in its own process.

They share no state, like any two routers. But an operator's call reaches only one of them, so that
one asks the others.
"""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from multiprocessing.connection import wait
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from kvtransfer import ConfigError, KVTransferError
from kvtransfer_services.daemon.process import end_with_parent, report

_Json = TypeVar("_Json")


class Siblings(AsyncExitStack):
    """One process's way to the others. It answers them while it is entered."""

    def __init__(self, listeners: Sequence[socket.socket] = (), number: int = 0) -> None:
        super().__init__()
        self._listeners, self._number = listeners, number
        self._shared: dict[str, Callable[..., Awaitable[object]]] = {}

    async def __aenter__(self) -> "Siblings":
        if self._listeners:
            own = self._listeners[self._number].dup()
            self.callback((await asyncio.start_unix_server(self._answer, sock=own)).close)
        return self

    def share(self, work: Callable[..., Awaitable[_Json]]) -> Callable[..., Awaitable[list[_Json]]]:
        """Make a function of texts run in every process, and give each one's result."""
        self._shared[work.__qualname__] = work

        async def everywhere(*texts: str) -> list[_Json]:
            if not self._listeners:
                return [await work(*texts)]
            call = json.dumps([work.__qualname__, *texts]).encode()
            return [*await asyncio.gather(*(_ask(each, call) for each in self._listeners))]

        return everywhere

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            name, *texts = json.loads(await reader.read())
            try:
                answer = [await self._shared[name](*texts), None]
            except ConfigError as error:
                answer = [None, str(error)]
            writer.write(json.dumps(answer).encode())


async def _ask(listener: socket.socket, call: bytes) -> Any:
    """Call a sibling, on a socket that only our own user can open."""
    reader, writer = await asyncio.open_unix_connection(listener.getsockname())
    with closing(writer):
        writer.write(call)
        writer.write_eof()
        result, refusal = json.loads(await reader.read())
    if refusal:
        raise ConfigError(refusal)
    return result


def run_siblings(count: int, run: Callable[[Siblings], None]) -> None:
    """Fork so many processes, and pass SIGINT and SIGTERM on to them.

    If one ends, all do: a new one would not know what an operator has changed.
    """

    def child(number: int) -> None:
        end_with_parent()
        try:
            run(Siblings(listeners, number))
        except Exception as error:
            raise SystemExit(report(error)) from None

    def pass_on(number: int, _: object = None) -> None:
        for each in children:
            with suppress(ProcessLookupError):
                if each.pid and each.exitcode is None:
                    os.kill(each.pid, number)

    with ExitStack() as stack:
        folder, fork = (
            stack.enter_context(TemporaryDirectory()),
            multiprocessing.get_context("fork"),
        )
        paths = (f"{folder}/{number}" for number in range(count))
        listeners = [
            stack.enter_context(socket.create_server(p, family=socket.AF_UNIX)) for p in paths
        ]
        children = [fork.Process(target=child, args=[number]) for number in range(count)]
        for each in children:
            each.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pass_on)
        wait([each.sentinel for each in children])
        pass_on(signal.SIGTERM)
        for each in children:
            each.join()
    if codes := {each.exitcode for each in children} - {0}:
        if codes == {2}:  # Each has said which setting is wrong.
            raise SystemExit(2)
        raise KVTransferError(f"one of the router's processes ended with status {codes.pop()}")
