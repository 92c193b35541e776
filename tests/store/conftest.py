import pytest

from tests.store.servers import BACKENDS, Lower, start_backend


@pytest.fixture(params=BACKENDS)
def backend(request, opened):
    return start_backend(request.param, opened)


@pytest.fixture(params=["disk", *BACKENDS])
def lower(request, opened, tmp_path):
    if request.param == "disk":
        return Lower("disk", {"disk": str(tmp_path / "kv")})
    return start_backend(request.param, opened)
