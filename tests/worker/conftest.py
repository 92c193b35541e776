from contextlib import ExitStack

import pytest

from tests.worker.cluster import Node


@pytest.fixture
def start(llama):
    """Starts workers. After the test, none of them may still hold a block or a lease."""
    nodes = []
    with ExitStack() as running:

        def start(role, **settings):
            nodes.append(Node(role, **{"model": llama} | settings))
            running.callback(nodes[-1].close)
            return nodes[-1]

        yield start
        for node in nodes:
            if not node.closed:
                node.await_idle()
