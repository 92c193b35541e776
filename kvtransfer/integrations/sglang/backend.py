"""The classes that SGLang takes as a transfer backend. They translate for lockstep.py's legs.

SGLang makes a sender or a receiver without its request, and scheduler.py then binds it to that.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVPoll, KVTransferMetric

from kvtransfer.errors import LeaseRevokedError, PullCancelledError
from kvtransfer.integrations.sglang import plugin
from kvtransfer.layout import Ints
from kvtransfer.plan.selection import ABSENT
from kvtransfer.rpc.v1.rooms_pb2 import FirstToken

if TYPE_CHECKING:  # SGLang's HTTP process imports this file too, and needs no connector.
    from kvtransfer.adapter.lockstep import Receiver, Sender

_POLLS = {
    "FAILED": KVPoll.Failed,
    "WAITING": KVPoll.Bootstrapping,
    "READY": KVPoll.WaitingForInput,
    "MOVING": KVPoll.Transferring,
    "DONE": KVPoll.Success,
}
_PADDING = 0
"""The page that SGLang gives to no request, and lets any kernel write."""


class KVManager:
    """Answers what SGLang's queues ask of any backend."""

    deferred_bootstrap = None
    kv_shard_size = 1
    enable_all_cp_ranks_for_transfer = supports_host_destination = supports_role_switch = False
    enable_deferred_decode_kv_release = True
    prefill_info_table = SimpleNamespace(get=lambda address: SimpleNamespace(dp_size=1))

    def __init__(self, args: Any, *_: object) -> None:
        plugin.check_hooked()
        self.kv_args = args
        self.receivers: set[KVReceiver] = set()

    def is_abort_release_safe(self, room: int, acks: int) -> bool:
        """Whether this rank has drained. SGLang frees a failed request's pages once all have."""
        return all(each.leg.is_drained for each in self.receivers if each.room == room)

    def clear_deferred_abort_state(self, room: int) -> None:
        """Do nothing, since a receiver has all of its own state."""

    def submit_prefill_recompute(self, receiver: object, payload: object) -> None:
        """Do nothing. A request that would need it has failed as it was bound."""


class KVSender:
    leg: "Sender"
    req: Any
    _next_send_wait_event: Any = None
    """SGLang sets it if a forward pass may still be writing the pages that it sends next."""

    def __init__(self, mgr: KVManager, bootstrap_room: int, **_: object) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._tokens, self._was_aborted = 0, False

    def pop_decode_prefix_len(self) -> int:
        """Have every page sent. Decode pulls only those that it lacks."""
        return 0

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index

    def send(
        self, kv_indices: Ints, state_indices: Sequence[Any] | None, num_kv_tokens: int
    ) -> None:
        adapter, written = plugin.adapter(), self._next_send_wait_event
        self._tokens, self._next_send_wait_event = self._tokens + num_kv_tokens, None
        self.leg.open(self.req.prefix_len)  # A cached prefix is sent before its batch runs.
        with adapter.after(written):
            self.leg.fill(self._tokens, kv_indices)
        if self._tokens == len(self.req.origin_input_ids):
            rows = {name: row.numpy().tobytes() for name, row in _metadata(self._row).items()}
            tails = adapter.offered_tails(self.req, state_indices or ())
            with adapter.after(written):
                self.leg.finish(tails, FirstToken(metadata=rows))

    def poll(self) -> int:
        return int(_POLLS[self.leg.poll().name])

    def get_transfer_metric(self) -> Any:
        layout = plugin.adapter().connector.cache.layout
        rows = [len(group.live(0, self._tokens)) for group in layout.groups]
        size = sum(rows[plane.group] * plane.row_bytes for plane in layout.planes)
        return KVTransferMetric(transfer_total_bytes=size)

    def abort(self) -> None:
        self._was_aborted = self._was_aborted or not self.leg.error
        self.leg.fail(LeaseRevokedError("the request was aborted"))

    def failed_by_requested_abort(self) -> bool:
        return self._was_aborted

    def failure_exception(self) -> NoReturn:
        raise self.leg.error or LeaseRevokedError("another rank's offer has failed")

    def clear(self) -> None:
        """Do nothing. The leg is closed as SGLang releases its request, on any path."""


class KVReceiver:
    leg: "Receiver"
    require_staging = supports_host_destination = False
    conclude_state = None
    abort_notified, bootstrap_infos = True, ()
    """With these, SGLang keeps a failed request's pages until `is_abort_release_safe`."""

    def __init__(self, mgr: KVManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr, self.address, self.room = mgr, bootstrap_addr, bootstrap_room
        self._row: int | None = None
        mgr.receivers.add(self)

    def init(self, prefill_dp_rank: int) -> None:
        """Do nothing, since the leg has joined its room already."""

    def send_metadata(
        self, kv_indices: Ints, aux_index: int, state_indices: Sequence[Any], decode_prefix_len: int
    ) -> None:
        """Start the pull. SGLang gives each table's last pages, after those that it has."""
        adapter, self._row, cached = plugin.adapter(), aux_index, decode_prefix_len
        groups, tokens = adapter.connector.cache.layout.groups, len(self.leg.load.prompt or ())
        tails = [kv_indices, *adapter.pool.tails(state_indices)]
        if cached == tokens and any(group.state for group in groups):
            # State moves with the last token, so take that one too, and throw its KV away.
            cached, tails[0] = tokens - 1, np.array([_PADDING])
        tables = [
            np.concatenate([np.full(group.blocks(tokens) - len(tail), ABSENT), tail])
            for group, tail in zip(groups, tails, strict=True)
        ]
        self.leg.start(cached, tables)  # type: ignore[arg-type]

    def poll(self) -> int:
        poll = int(_POLLS[self.leg.poll().name])
        if poll == KVPoll.Success and self._row is not None and self.leg.first_token:
            _write_first_token(self._row, self.leg.first_token, self.room)
            self._row = None
        return poll

    def abort(self) -> None:
        self.leg.fail(PullCancelledError("the request was aborted"))

    def failure_exception(self) -> NoReturn:
        """SGLang calls it on every rank, when any has failed. So stop this one's pull."""
        self.leg.fail(PullCancelledError("another rank's pull has failed"))
        assert self.leg.load.error
        raise self.leg.load.error

    def clear(self) -> None:
        self.leg.close()
        self.kv_mgr.receivers.discard(self)


def _metadata(row: int) -> Mapping[str, torch.Tensor]:
    """Return a request's row in each of SGLang's metadata buffers, as bytes."""
    buffers = vars(plugin.adapter().scheduler.disagg_metadata_buffers).items()
    return {name: each[row].view(torch.uint8) for name, each in buffers if torch.is_tensor(each)}


def _write_first_token(row: int, first: FirstToken, room: int) -> None:
    """Fill a metadata row, as prefill's rank would have. The room marks it as written."""
    logprobs = first.logprobs
    values: dict[str, bytes] = {
        "output_ids": np.array(first.token, np.int32).tobytes(),
        "cached_tokens": np.array([first.cached_tokens] * 2, np.int32).tobytes(),
        "output_token_logprobs_idx": np.array(first.token, np.int32).tobytes(),
        "output_token_logprobs_val": np.array(logprobs.logprob, np.float32).tobytes(),
        "output_top_logprobs_idx": np.array(logprobs.top_tokens, np.int32).tobytes(),
        "output_top_logprobs_val": np.array(logprobs.top_logprobs, np.float32).tobytes(),
        **first.metadata,
        "bootstrap_room": np.array(room, np.uint64).tobytes(),
    }
    for name, ours in _metadata(row).items():
        fitted = values.get(name, b"")[: len(ours)].ljust(len(ours), b"\0")
        ours.numpy()[:] = np.frombuffer(fitted, np.uint8)


CLASSES = {
    "manager": KVManager,
    "sender": KVSender,
    "receiver": KVReceiver,
    "bootstrap_server": SimpleNamespace,  # The first rank's scheduler serves the port instead.
}
