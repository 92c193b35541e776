"""Paged attention: a layer writes its new tokens' KV to the pool, and then attends to the pool.

Nothing here knows whether a prefix came from an earlier chunk, a decode step, the prefix cache or
another worker. That is why those features cannot disagree.
"""

from kvtransfer_services.engine.attention.batch import Batch, Pattern, Segment, Sparsity
from kvtransfer_services.engine.attention.pieces import attend, attend_in_pieces

__all__ = ["Batch", "Pattern", "Segment", "Sparsity", "attend", "attend_in_pieces"]
