"""Our connector, with a gate at which a test can hold a real prefill. vLLM loads it by this path.

The file that GATE names says where: "before 64" holds the step that starts at that token, and
"after 128" the one that ends there. A held rank adds a file beside it. This connector also
publishes every layer, however small.
"""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.waiting import wait_until

CONNECTOR = {"kv_connector": "GatedConnector", "kv_connector_module_path": __name__}


@contextmanager
def closed(gate, place):
    """Gives a function that waits until prefill is held there."""
    gate.write_text(place)
    try:
        yield lambda: wait_until(gate.with_suffix(".reached").exists, 120)
    finally:
        gate.unlink()
        gate.with_suffix(".reached").unlink(missing_ok=True)


def _hold(places):
    gate = Path(os.environ.get("GATE", "no gate"))
    with suppress(FileNotFoundError):
        if places and (place := gate.read_text()) in places:
            gate.with_suffix(".reached").touch()
            while gate.read_text() == place:
                time.sleep(0.01)


def __getattr__(name):
    """Only vLLM's processes need the class, and so its import of vLLM."""
    if name != CONNECTOR["kv_connector"]:
        raise AttributeError(name)
    from kvtransfer.integrations.vllm.connector import KVTransferConnector

    class GatedConnector(KVTransferConnector):
        def bind_connector_metadata(self, plan):
            _hold({f"before {fill.tokens.start}" for fill in plan.fills})
            plan.fills = [fill._replace(piece=min(fill.piece, 1)) for fill in plan.fills]
            super().bind_connector_metadata(plan)

        def wait_for_save(self):
            super().wait_for_save()
            _hold({f"after {fill.tokens.stop}" for fill in self._get_connector_metadata().fills})

    return globals().setdefault(name, GatedConnector)
