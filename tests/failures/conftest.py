from tests.worker.conftest import start  # noqa: F401
