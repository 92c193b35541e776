"""Runs `kvtransfer` on a host, in a fork of a process that has done its imports.

They take seconds, which would leave time for few restarts.
"""

import ctypes
import multiprocessing
import os
import sys
import threading

_CONTEXT = multiprocessing.get_context("forkserver")


def start(host, arguments, log, sabotage=""):
    """`sabotage` is Python that the process runs first."""
    _CONTEXT.set_forkserver_preload(["tests.chaos.preloaded"])  # Other suites name their own.
    given = host.namespace, list(map(str, arguments)), log, sabotage
    (process := _CONTEXT.Process(target=_run, args=given, daemon=True)).start()
    return process


def _run(namespace, arguments, log, sabotage):
    from kvtransfer_services.cli import main

    with open(namespace) as network, open(log, "a") as output:
        assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    threading.Thread(target=_end_with_the_test, daemon=True).start()
    exec(sabotage, {})
    sys.argv = ["kvtransfer", *arguments]
    main()


def _end_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)
