"""The data port, through which `zmq`, `ucx` and checksums ask a source for packed chunks."""
