"""Our connector inside vLLM, which loads `KVTransferConnector` from here by name.

Importing this package does not import vLLM.
"""


def __getattr__(name: str) -> object:
    if name == "KVTransferConnector":
        from kvtransfer.integrations.vllm.connector import KVTransferConnector

        return KVTransferConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
