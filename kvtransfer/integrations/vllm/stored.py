"""The store as vLLM's external prefix cache. Its calls run off the scheduler's thread."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvtransfer.client.forgiving import COUNTS, ForgivingStore
from kvtransfer.client.store import HostedStoreClient
from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm.metrics import Tally
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_CALLS = 64
"""Gets at once, and puts at once. Further gets wait their turn, and further puts are dropped."""
_PUT_SECONDS = 60.0

log = logging.getLogger(__name__)


def check_storable(layout: KVLayout) -> None:
    if plane := next((plane for plane in layout.planes if plane.opaque), None):
        raise ConfigError(
            f"the store cannot keep this cache: {plane} is opaque ({plane.opaque}); drop the "
            "option `store`, or choose an attention backend and a dtype that kvtransfer knows"
        )


class Stored(ForgivingStore):
    def __init__(
        self, address: str, timeout: float, ranks: Sequence[KVLayout], trust: Trust, tally: Tally
    ) -> None:
        self._renamable = client = HostedStoreClient(
            address, EntryFormat.of(*ranks).layout, trust=trust
        )
        super().__init__(client, timeout, lambda name, amount: tally.count(*COUNTS[name], amount))
        self._gets = ThreadPoolExecutor(_CALLS, "kvtransfer-get")
        self._puts = ThreadPoolExecutor(_CALLS, "kvtransfer-put")
        self._putting: set[Future[None]] = set()
        self._model: str | None = ranks[0].model
        self._saves = not any(group.window for layout in ranks for group in layout.groups)
        if not self._saves:
            log.warning(
                "this instance will read the store but not write to it, since its sliding-window "
                "layers drop their older tokens; pass --disable-hybrid-kv-cache-manager to write"
            )

    def start_get(self, prompt: Prompt, held: int) -> Future[Ticket | None] | None:
        """A ticket for more of the prompt than is held, unless there is no point in asking."""
        if min(len(prompt) // ENTRY_TOKENS * ENTRY_TOKENS, len(prompt) - 1) <= held:
            return None
        if self._model and not self.down:
            return self._gets.submit(self.get, prompt, held)
        self.count("misses", 1)
        return None

    def takes(self) -> bool:
        """Whether a put is worth the blocks that it would pin."""
        if not (self._saves and self._model):
            return False
        self._putting = {put for put in self._putting if not put.done()}
        if not self.down and len(self._putting) < _CALLS:
            return True
        self.count("dropped", 1)
        return False

    def start_put(
        self, prompt: Prompt, known: int, revoke: Callable[[Ticket], object], ticket: Ticket
    ) -> None:
        if ticket.model != self._model:  # The weights have changed since the offer.
            revoke(ticket)
            return
        self._putting.add(put := self._puts.submit(self.put, prompt, ticket, known, _PUT_SECONDS))
        put.add_done_callback(lambda _: revoke(ticket))

    def use(self, model: str | None) -> None:
        """Load and save this fingerprint's entries from now on, or with None, none at all."""
        self._model = model
        if model:
            self._renamable.rename(model)

    def close(self) -> None:
        self._gets.shutdown(wait=False, cancel_futures=True)
        self._puts.shutdown(wait=False, cancel_futures=True)
        super().close()
