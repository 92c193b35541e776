from pathlib import Path

from tests.cluster import Program, Router
from tests.router.requests import begin, chunks
from tests.waiting import wait_until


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
