from kvtransfer_services.cli.local.child import Child
from kvtransfer_services.cli.local.cluster import ClusterSpec
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.worker.settings import WorkerSettings
from tests.cluster import environment
from tests.waiting import wait_until


def threads(cores, asked=None, **counts):
    worker = WorkerSettings(role="decode", model="m", port=0, threads=asked)
    workers = ClusterSpec(RouterSettings(model="m"), worker, **counts).workers(cores)
    return {name: worker.threads for name, worker in workers.items()}


def test_the_workers_divide_the_cores():
    assert threads(13, prefill=1, decode=2) == {"prefill": 4, "decode 1": 4, "decode 2": 4}
    assert threads(1, prefill=0, decode=2) == {"decode 1": 1, "decode 2": 1}


def test_a_thread_count_that_was_asked_for_is_kept():
    assert threads(8, asked=3) == {"prefill": 3, "decode": 3}


def test_a_childs_output_is_still_read_once_ours_is_closed():
    heard = []

    def on_line(_, line):
        heard.append(line)
        raise BrokenPipeError

    child = Child("help", ["--help"], environment(), on_line)
    wait_until(child.failure)
    assert "Commands:" in heard
