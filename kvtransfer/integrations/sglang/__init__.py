"""Our transfer backend and external cache inside SGLang, which loads plugin.py by its entry point.

Importing this package does not import SGLang, which loads `StoreLinker` from here by name.
"""


def __getattr__(name: str) -> object:
    if name == "StoreLinker":
        from kvtransfer.integrations.sglang.linker import StoreLinker

        return StoreLinker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
