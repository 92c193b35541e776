from pathlib import Path

import psutil
import pytest

from tests.cluster import Program, Router
from tests.router.requests import begin, chunks
from tests.waiting import wait_until

KILLS = [
    pytest.param(f"{who} is killed", marks=pytest.mark.thorough) for who in ("one", "the first")
]


def test_a_router_process_serves_without_torch_and_stops_cleanly(stage, model):
    workers = [stage.worker("decode", token="secret") for _ in range(2)]
    env = {
        "KVTRANSFER_MODEL": model,
        "KVTRANSFER_DECODE": " ".join(worker.address for worker in workers),
        "KVTRANSFER_TOKEN": "secret",
    }
    with Program("router", "--port", 0, "--shutdown-timeout", 0.1, env=env) as program:
        router = Router(program.wait_for(r"serving on (\S+)\n")[1], "secret")
        stage.enter_context(router.http)
        wait_until(lambda: router.states() == ["ready", "ready"])
        assert router.complete("one two")["choices"][0]["text"] == "one two"
        chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        assert router.http.post("/v1/chat/completions", json=chat).status_code == 200

        libraries = Path(f"/proc/{program.process.pid}/maps").read_text()
        assert "tokenizers" in libraries
        assert "libtorch" not in libraries

        for worker in workers:
            worker.hang_after = 1
        with begin(router, stream=True) as unending:
            next(stream := chunks(unending))
            program.process.terminate()
            assert [chunk["error"]["message"] for chunk in stream] == [
                "the router is stopping; try again"
            ]
        assert program.finish() == 0
        assert not any(text in program.output for text in ("Traceback", "/v1/", "secret"))


@pytest.mark.parametrize("end", ["SIGTERM", *KILLS])
def test_several_processes_behind_one_port_act_as_one_router(stage, model, end):
    old, new = (stage.worker("decode", token="secret") for _ in range(2))
    options = "--model", model, "--decode", old.address, "--port", 0, "--processes", 2
    with Program("router", *options, env={"KVTRANSFER_TOKEN": "secret"}) as program:
        router = Router(program.wait_for(r"serving on (\S+)\n")[1], "secret")
        stage.enter_context(router.http)
        router.http.headers.update({"Authorization": "Bearer secret", "Connection": "close"})

        def served(process):
            return router.metric("responses_total", status="200", process=process)

        def use_both():
            before = {process: served(process) for process in "01"}
            wait_until(lambda: router.complete("a") and all(served(p) > before[p] for p in before))

        wait_until(lambda: router.metric("workers", state="ready") == 2)
        use_both()
        router.http.post("/workers/add", json={"address": new.address, "role": "decode"})
        wait_until(lambda: router.metric("workers", state="ready") == 4)
        router.http.post("/workers/remove", json={"address": old.address})
        earlier = len(old.requests)
        use_both()
        assert len(old.requests) == earlier
        listed = router.http.get("/requests").json()["requests"]
        assert len(listed) == min(earlier + len(new.requests), 100)
        refused = router.http.post(
            "/workers/role", json={"address": new.address, "role": "prefill"}
        )
        assert (refused.status_code, "both roles" in refused.text) == (400, True)

        child = psutil.Process(program.process.pid).children()[-1]
        ends = {"SIGTERM": program.process.terminate, "one is killed": child.kill}
        ends.get(end, program.process.kill)()
        assert program.finish() == {"SIGTERM": 0, "one is killed": 1}.get(end, -9)
        wait_until(lambda: not program.family())
        assert "Traceback" not in program.output
