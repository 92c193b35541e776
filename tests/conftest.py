import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("KVTRANSFER_")]:
    del os.environ[name]

pytest.register_assert_rewrite("tests")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
