"""Our connector, with a gate at which a test can hold a real prefill. vLLM loads it by this path.

The file that GATE names says where: "before 64" holds the step that starts at that token, and
"until 128" the one that would end there. "after 128" holds that one once it has run. A held rank
adds a file beside it. The file may instead say to keep a copy of the state that is offered, or to
offer that copy in place of the right one. This connector also publishes every layer, however small.
"""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.waiting import wait_until

CONNECTOR = {"kv_connector": "GatedConnector", "kv_connector_module_path": __name__}
KEEP_STATE, SWAP_STATE = "keep the state", "swap the state"
_GATE, _kept = Path(os.environ.get("GATE", "no gate")), {}


@contextmanager
def closed(gate, place):
    """Gives a function that waits until prefill is held there."""
    gate.write_text(place)
    try:
        yield lambda: wait_until(gate.with_suffix(".reached").exists, 120)
    finally:
        gate.unlink()
        gate.with_suffix(".reached").unlink(missing_ok=True)


def hold(places):
    with suppress(FileNotFoundError):
        if places and (place := _GATE.read_text()) in places:
            _GATE.with_suffix(".reached").touch()
            while _GATE.read_text() == place:
                time.sleep(0.01)


def _tamper(described, tables):
    layout, ours = described.cache.layout, described.tables(tables)
    with suppress(FileNotFoundError):
        command = _GATE.read_text()
        for number, (plane, *_) in layout.tensors.items():
            tensor, table = described.cache.tensors[number], ours[plane.group]
            if layout.groups[plane.group].state and command == KEEP_STATE:
                _kept[number] = tensor[table].clone()
            elif layout.groups[plane.group].state and command == SWAP_STATE:
                tensor[table] = _kept[number]


def __getattr__(name):
    """Only vLLM's processes need the class, and so its import of vLLM."""
    if name != CONNECTOR["kv_connector"]:
        raise AttributeError(name)
    from kvtransfer.integrations.vllm.connector import KVTransferConnector

    class GatedConnector(KVTransferConnector):
        def bind_connector_metadata(self, plan):
            hold({f"before {fill.tokens.start}" for fill in plan.fills})
            hold({f"until {fill.tokens.stop}" for fill in plan.fills})
            plan.fills = [fill._replace(piece=min(fill.piece, 1)) for fill in plan.fills]
            super().bind_connector_metadata(plan)

        def wait_for_save(self):
            for _, _, tables in self._get_connector_metadata().offers:
                _tamper(self._rank._cache, tables)
            super().wait_for_save()
            hold({f"after {fill.tokens.stop}" for fill in self._get_connector_metadata().fills})

    return globals().setdefault(name, GatedConnector)
