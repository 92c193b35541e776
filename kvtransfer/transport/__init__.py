"""The ways to move bytes from a source's pool into a reader's. `base.py` has the contract."""

from kvtransfer.transport.base import Link, SourceInfo, TransportContext
from kvtransfer.transport.manager import TRANSPORTS, TransportManager
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.table import Claim
