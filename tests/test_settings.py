"""The settings mechanism, as a connector uses it. tests/cli covers flags."""

import pytest
from pydantic import ByteSize, TypeAdapter

from kvtransfer.errors import ConfigError
from kvtransfer.settings import Sources, TransferSettings, parse_size


def sources(**given):
    return Sources(TransferSettings.model_fields, given, "key {}".format)


def refusal(**given):
    with pytest.raises(ConfigError) as refused, sources(**given).explaining() as found:
        found.build(TransferSettings)
    return str(refused.value)


def test_sizes():
    sizes = {"4GiB": 4 << 30, "4Gi": 4 << 30, "1.5 gb": 1_500_000_000, "512M": 512 * 10**6, "7": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1GiB", "4 gigs", "1e9", "4GiB+512MiB", "nan", "inf"):
        with pytest.raises(ConfigError, match="is not a size"):
            parse_size(text)


def test_pydantics_sizes_would_not_do():
    parse = TypeAdapter(ByteSize).validate_python
    assert (parse("4GiB+512MiB"), parse("1,5GiB")) == (4 << 30, 1)
    with pytest.raises(ValueError, match="byte unit"):
        parse("4Gi")


def test_a_key_beats_its_variable_and_may_be_text_or_json(monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TRANSPORT", "ZMQ ")
    monkeypatch.setenv("KVTRANSFER_THREADS", "many")
    settings = sources(threads=2, allow_lossy=" Yes", lease_ttl="2m").build(TransferSettings)
    assert settings == TransferSettings(transport="zmq", threads=2, allow_lossy=True, lease_ttl=120)


def test_a_refusal_names_the_key_or_the_variable(monkeypatch):
    assert refusal(threads=0).startswith("key threads is 0; it must be")
    assert refusal(store="nowhere").startswith("key store: 'nowhere' is not an address")
    monkeypatch.setenv("KVTRANSFER_LEASE_TTL", "inf")
    assert refusal() == "KVTRANSFER_LEASE_TTL is inf; it must be a finite number"


def test_an_unknown_key_is_refused_without_its_value():
    with pytest.raises(ConfigError, match=r"^key token is unknown; the options are (?!.*secret)"):
        sources(token="secret")


@pytest.mark.parametrize(
    ("message", "explained"),
    [
        ("--transport is x; or pass --insecure", "key transport is x; or pass KVTRANSFER_INSECURE"),
        ("check --ucx-devices and --store-x", "check KVTRANSFER_UCX_DEVICES and --store-x"),
        ("cannot listen on here:1", "cannot listen on here:1 (here is from key host)"),
        ("start it with '--transport'", "start it with '--transport'"),
        ("there is no room for 2 tokens", "there is no room for 2 tokens"),
    ],
)
def test_a_later_error_names_the_origin(monkeypatch, message, explained):
    monkeypatch.setenv("KVTRANSFER_UCX_DEVICES", "lo")
    assert sources(transport="x", host="here", threads=2).explain(message) == explained


def test_a_blank_switch_is_off(monkeypatch):
    monkeypatch.setenv("KVTRANSFER_ALLOW_LOSSY", " ")
    assert sources().build(TransferSettings).allow_lossy is False


def test_changed_settings_are_checked_again():
    with pytest.raises(ConfigError, match="--threads is 0"):
        TransferSettings().replace(threads=0)
