"""Derives the copies between two layouts and their block tables. Pure, and without torch."""

from kvtransfer.plan.copy import Copy, End, Row, batches
from kvtransfer.plan.joins import Joiner
from kvtransfer.plan.planner import Move, Planner
from kvtransfer.plan.runs import Runs
from kvtransfer.plan.selection import Blocks, Selection, block_tables, check_tables
from kvtransfer.plan.watermark import Watermark
