import socket
import ssl
from pathlib import Path

import pytest

from kvtransfer import Trust, errors
from kvtransfer.rpc.trust import Address
from kvtransfer.transport import local
from kvtransfer.transport.ucx import rdma
from tests.certificates import Authority
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds
from tests.stranger import Stranger, described, tap_data_connections


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def move(source, reader):
    receipt = reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()
    assert holds(reader.cache, TABLES, range(40))
    return receipt.transport


@pytest.mark.parametrize("encrypted", [False, True])
def test_kv_on_the_wire_is_legible_only_without_tls(
    make_source, make_reader, authority, opened, monkeypatch, encrypted
):
    trust, seen = Trust("secret", **authority.member() if encrypted else {}), bytearray()
    source, reader = make_source(trust=trust), make_reader(trust=trust, transport="zmq", threads=3)
    monkeypatch.setattr("kvtransfer.transport.zmq._SMALLEST_TILE", 1)
    tapped = tap_data_connections(monkeypatch, opened, lambda data, _: seen.extend(data))
    assert move(source, reader) == "zmq" and len(tapped) == 1 + 3
    first_token = source.cache.view(0, "k")[3, 0].numpy().tobytes()
    assert len(seen) > 40 * 4 * len(first_token)
    assert (first_token in seen) != encrypted
    pages = [
        tensor[block].numpy().tobytes()[:64]
        for tensor in source.cache.tensors
        for block in TABLES[0]
    ]
    assert not (encrypted and any(page in seen for page in pages))


def test_the_control_port_speaks_tls_to_an_independent_client(make_source, authority):
    address = Address.parse(make_source(trust=Trust(**authority.member())).address)
    context = ssl.create_default_context(cafile=authority.ca)
    context.set_alpn_protocols(["h2"])
    plain = socket.create_connection((address.host, address.port))
    with context.wrap_socket(plain, server_hostname=address.host) as connection:
        assert (connection.version(), connection.selected_alpn_protocol()) == ("TLSv1.3", "h2")


def test_an_encrypting_data_port_takes_no_password(make_source, authority):
    trust = Trust(**authority.member())
    port = described(make_source(trust=trust), trust).data
    with Stranger(port.port, port.key) as stranger:
        assert stranger.was_refused()


@pytest.mark.parametrize("mutual", [False, True])
def test_who_may_call(make_source, authority, tmp_path, mutual):
    source = make_source(trust=Trust(**authority.member(), tls_mutual=mutual))
    other = Authority(tmp_path, "other")

    def admitted(**tls):
        try:
            return bool(described(source, Trust(**tls)).incarnation)
        except errors.PeerUnavailableError:
            return False

    assert admitted(**authority.member())
    assert admitted(tls_ca=authority.ca) != mutual
    assert admitted(**other.member() | {"tls_ca": authority.ca}) != mutual
    assert not admitted() and not admitted(**authority.member() | {"tls_ca": other.ca})


def test_a_certificate_must_name_the_host_or_else_the_given_name(make_source, authority):
    member = authority.member("cluster.test")
    source = make_source(trust=Trust(**member))
    assert described(source, Trust(**member, tls_name="cluster.test")).blocks == 4
    for name in (None, "other.test"):
        with pytest.raises(errors.PeerUnavailableError):
            described(source, Trust(**member, tls_name=name))


def test_a_reader_that_requires_encryption_takes_nothing_in_the_clear(
    make_source, make_reader, authority
):
    with pytest.raises(errors.PeerUnavailableError):
        move(make_source(), make_reader(trust=Trust(**authority.member())))


def test_auto_passes_over_rdma_when_encryption_is_required(
    make_source, make_reader, authority, monkeypatch, caplog
):
    monkeypatch.setattr(rdma, "active_ports", lambda: ["lo"])
    monkeypatch.setattr(local.memfd, "is_held", lambda *_: False)
    assert move(make_source(), make_reader()) == "ucx"
    trust = Trust(**authority.member())
    assert move(make_source(trust=trust), make_reader(trust=trust)) == "zmq"
    assert "over ucx: it cannot encrypt" in caplog.text


def test_ucx_goes_in_the_clear_only_if_both_sides_name_it(
    make_source, make_reader, authority, caplog
):
    trust = Trust(**authority.member())
    reader = make_reader(trust=trust, transport="ucx")
    assert "sends KV unencrypted" in caplog.text
    with pytest.raises(errors.TransportUnavailableError, match="cannot encrypt"):
        move(make_source(trust=trust), reader)
    assert move(make_source(trust=trust, transport="ucx"), reader) == "ucx"


def test_files_that_went_through_windows_work(make_source, make_reader, authority):
    member = authority.member()
    for path in map(Path, member.values()):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    trust = Trust(**member, tls_mutual=True)
    assert move(make_source(trust=trust), make_reader(trust=trust)) == "local"


def test_mistakes_are_named(make_source, authority):
    member = authority.member()
    for message, change in {
        "together": {"tls_key": None},
        "cannot read --tls-ca": {"tls_ca": "/nowhere"},
        "not a PEM certificate and its key": {"tls_key": authority.issue()[1]},
        "holds no PEM certificate": {"tls_ca": member["tls_key"]},
        "--tls-mutual needs": {"tls_ca": None, "tls_mutual": True},
        "to listen with TLS": {"tls_cert": None, "tls_key": None},
    }.items():
        with pytest.raises(errors.ConfigError, match=message):
            make_source(trust=Trust(**member | change))
