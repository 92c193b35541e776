import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.cluster import Router

_SHORT = 4
"""Answers are cut to this, or 128 samples of a whole context would take real workers minutes."""


def fuzz(router: Router, examples: int):
    """Sends what the OpenAPI document allows, and what it forbids. Returns the statuses."""
    import schemathesis

    schema, statuses = schemathesis.openapi.from_url(f"{router.url}/openapi.json"), set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = (operation.as_strategy(mode) for mode in schemathesis.GenerationMode)

        @given(st.one_of(*modes) if operation.method == "post" else operation.as_strategy())
        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            if isinstance(body := case.body, dict):
                body.pop("model", None)  # Or nearly all would stop at a 404.
                body.setdefault("max_tokens", _SHORT)
                for name in body.keys() & {"max_tokens", "max_completion_tokens", "min_tokens"}:
                    if body[name] in range(_SHORT, 1024):
                        body[name] = _SHORT
            response = case.call(timeout=120)
            assert response.status_code < 500, response.text
            statuses.add(response.status_code)

        check()
    return statuses


@pytest.mark.filterwarnings("ignore")
@pytest.mark.thorough
def test_schemathesis_finds_no_server_error(router):
    assert fuzz(router, 60) >= {200, 400, 404}
