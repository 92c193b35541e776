"""All that a daemon would import or compile at its start."""

from importlib import import_module

for name in ("cli", "router.daemon", "store.daemon", "worker.daemon"):
    import_module(f"kvtransfer_services.{name}")
