import time


def wait_until(condition, timeout=30, every=0.01):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s: {condition}"
        time.sleep(every)
    return value
