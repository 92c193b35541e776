"""Two layouts and their block tables give the copies between them. Pure."""

from kvtransfer.plan.copy import Copy, End, Row, batches
from kvtransfer.plan.joins import Joiner
from kvtransfer.plan.move import Move
from kvtransfer.plan.planner import Planner
from kvtransfer.plan.runs import Runs
from kvtransfer.plan.selection import Blocks, Selection, block_tables, check_tables
from kvtransfer.plan.watermark import Watermark

__all__ = [
    "Blocks",
    "Copy",
    "End",
    "Joiner",
    "Move",
    "Planner",
    "Row",
    "Runs",
    "Selection",
    "Watermark",
    "batches",
    "block_tables",
    "check_tables",
]
