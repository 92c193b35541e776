import pytest

from kvtransfer import ConfigError
from kvtransfer_services.router.http.keys import ApiKeys
from tests.waiting import wait_until


def test_the_keys_follow_their_file(stage, tmp_path, caplog):
    (file := tmp_path / "keys").write_text("\ufeff# the team\r\nfirst\r\n\r\n second \r\n")
    router = stage.router(stage.worker("decode"), api_key="own", api_key_file=str(file))

    def admitted():
        keys = ("own", "first", "second", "third", "# the team", "")
        ask = lambda key: {"Authorization": "Bearer none", "X-Api-Key": key}  # noqa: E731
        return [key for key in keys if router.http.get("/v1/models", headers=ask(key)).is_success]

    assert admitted() == ["own", "first", "second"]
    file.write_text("second\nthird\n")
    wait_until(lambda: admitted() == ["own", "second", "third"])
    file.unlink()
    wait_until(lambda: admitted() and "keeping the API keys" in caplog.text)
    assert admitted() == ["own", "second", "third"]


def test_a_file_without_a_key_does_not_open_the_router(tmp_path):
    (file := tmp_path / "keys").write_text("# none yet\n")
    with pytest.raises(ConfigError, match="has no key"):
        ApiKeys(None, str(file))
