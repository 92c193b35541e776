from tests.worker.conftest import llama, start  # noqa: F401
