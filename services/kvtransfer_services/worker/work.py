"""What both roles do for a call: keep a job, and perhaps pull KV into its blocks."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from kvtransfer import Connector, Prompt, Pull, Receipt, Ticket
from kvtransfer.errors import PullCancelledError, QuarantinedError, TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Job, Reserved
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.counters import Counters
from kvtransfer_services.worker.stored import Stored

_P = ParamSpec("_P")
_Event = TypeVar("_Event")

log = logging.getLogger(__name__)


class _SpoiledError(Exception):
    """A load from the store may still write to the job's blocks."""


@dataclass
class Work:
    engine: Engine
    connector: Connector
    counters: Counters
    call: Call
    stored: Stored | None
    converted: bool = False
    """Whether its pull brought KV of another dtype."""
    _pull: Pull | None = None

    def run(
        self,
        role: "Callable[Concatenate[Work, _P], Iterator[_Event]]",
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Generator[_Event, None, None]:
        """If a load spoils its blocks, it starts again in others. It has yielded nothing yet."""
        try:
            yield from role(self, *args, **kwargs)
        except _SpoiledError:
            yield from role(replace(self, stored=None, _pull=None), *args, **kwargs)

    def pull(self, ticket: Ticket, prompt: Prompt, held: Reserved, stop: int) -> Receipt:
        """The tokens that the blocks lack, up to `stop`."""
        receipt = self._fetch(ticket, prompt, held, stop, self.call.timeout)
        self.counters.count_pull(receipt.tokens)
        self.converted = receipt.converted and receipt.tokens > 0
        return receipt

    def load(self, prompt: Prompt, held: Reserved) -> Receipt | None:
        """As much more of the prompt as the store has, but for its last token."""
        began, last = time.monotonic(), len(prompt) - 1
        if not self.stored or held.cached >= min(len(prompt) // ENTRY_TOKENS * ENTRY_TOKENS, last):
            return None
        if not (ticket := self.stored.get(prompt, held.cached)):
            return None
        prefix = prompt.prefix(ticket.tokens)
        left = max(began + self.stored.timeout - time.monotonic(), 0)
        try:
            receipt = self._fetch(ticket, prefix, held, min(len(prefix), last), left)
        except PullCancelledError:
            raise
        except QuarantinedError as error:
            self.stored.fail(error.reason, error)
            raise _SpoiledError from error
        except TransferError as error:
            self.stored.fail(error.reason, error)
            return None
        self.stored.count("loaded_tokens", receipt.tokens)
        return replace(receipt, transport="store", seconds=time.monotonic() - began)

    def _fetch(
        self, ticket: Ticket, prompt: Prompt, held: Reserved, stop: int, timeout: float
    ) -> Receipt:
        self._pull = self.connector.pull(
            ticket, prompt, held.blocks, start=min(held.cached, stop), stop=stop, timeout=timeout
        )
        self.call.on_end(self._pull.cancel)
        receipt = self._pull.result(timeout)
        self.counters.pulls.count(receipt)
        log.debug(
            "pulled %d tokens over %s in %.1f ms",
            receipt.tokens,
            receipt.transport,
            receipt.seconds * 1e3,
        )
        return receipt

    @contextmanager
    def or_recompute(self) -> Iterator[None]:
        """A transfer that fails in this block is counted, and leaves its tokens to be computed."""
        try:
            yield
        except PullCancelledError:
            raise
        except QuarantinedError as error:
            self.counters.pulls.fail(error)
            raise
        except TransferError as error:
            self.counters.pulls.fail(error)
            log.warning("recomputing the prompt (%s): %s", error.reason, error)

    def close(self, job: Job) -> None:
        if self._pull is None:
            job.close()
        else:  # Until the pull is done, bytes may still land in the blocks.
            self._pull.add_done_callback(lambda _: job.close())
