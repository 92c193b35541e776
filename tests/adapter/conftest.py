import pytest

from tests.adapter.fake_engine import FakeEngine


@pytest.fixture
def engine(opened):
    return lambda *role, **options: opened(FakeEngine(*role, **options))
