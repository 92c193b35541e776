"""How much host memory a transfer takes beyond the pools."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path


def peak_growth(pids: Sequence[int], work: Callable[[], object]) -> int:
    """The most bytes by which the processes' private memory grows. Pools are shared memory."""

    def private() -> int:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return 1024 * sum(int(re.findall(r"RssAnon:\s*(\d+)", text)[0]) for text in texts)

    before = peak = private()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while wait([working], 0.002).not_done:
            peak = max(peak, private())
        working.result()
    return max(peak, private()) - before
