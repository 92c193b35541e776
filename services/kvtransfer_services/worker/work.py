"""What both roles do for a call: keep a job, and perhaps pull KV into its blocks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvtransfer import Connector, Prompt, Pull, Receipt, Ticket
from kvtransfer.errors import PullCancelledError, QuarantinedError, TransferError
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Job, Reserved
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.counters import Counters

log = logging.getLogger(__name__)


@dataclass
class Work:
    engine: Engine
    connector: Connector
    counters: Counters
    call: Call
    _pull: Pull | None = None

    def pull(self, ticket: Ticket, prompt: Prompt, held: Reserved, stop: int) -> Receipt:
        """The tokens that the blocks lack, up to `stop`."""
        start, timeout = min(held.cached, stop), self.call.timeout
        self._pull = self.connector.pull(
            ticket, prompt, held.blocks, start=start, stop=stop, timeout=timeout
        )
        self.call.on_end(self._pull.cancel)
        receipt = self._pull.result(timeout)
        self.counters.count_pull(receipt.tokens)
        return receipt

    @contextmanager
    def or_recompute(self) -> Iterator[None]:
        """A transfer that fails in this block is counted, and leaves its tokens to be computed."""
        try:
            yield
        except PullCancelledError:
            raise
        except QuarantinedError as error:
            self.counters.count_failure(error.reason)
            raise
        except TransferError as error:
            self.counters.count_failure(error.reason)
            log.warning(
                "recomputing request %r (%s): %s", self.call.request_id, error.reason, error
            )

    def close(self, job: Job) -> None:
        if self._pull is None:
            job.close()
        else:  # Until the pull is done, bytes may still land in the blocks.
            self._pull.add_done_callback(lambda _: job.close())
