import itertools
import logging
import random
import secrets
import time
from collections import Counter

import pytest

from kvtransfer.errors import KVTransferError

_THOROUGH_SECONDS = 15


@pytest.fixture(params=["quick", pytest.param("thorough", marks=pytest.mark.thorough)])
def fuzz(request, caplog):
    """Call it on a function of a generator. It counts what that returned, or refused with.

    Any other error fails the test with the case's seed, and so does one that was only logged.
    """

    def seeds(cases):
        if request.param == "quick":
            return range(cases)
        deadline = time.monotonic() + _THOROUGH_SECONDS
        fresh = itertools.count(secrets.randbits(40))
        return itertools.chain(
            range(cases), itertools.takewhile(lambda _: time.monotonic() < deadline, fresh)
        )

    def run(case, cases):
        endings = Counter()
        for seed in seeds(cases):
            caplog.clear()
            try:
                try:
                    endings[case(random.Random(seed))] += 1
                except KVTransferError as error:
                    endings[error.reason] += 1
                assert all(record.levelno < logging.ERROR for record in caplog.records), caplog.text
            except Exception as error:
                error.add_note(f"The case's seed is {seed}.")
                raise
        print(f"{endings.total()} cases: {dict(endings)}")
        return endings.keys()

    return run
