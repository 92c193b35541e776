import pytest

from tests.engine.driving import start_engine


@pytest.fixture
def start():
    engines = []

    def start(model, **settings):
        engines.append(start_engine(model, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
