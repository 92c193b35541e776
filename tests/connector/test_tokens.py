"""Every way in needs the cluster token, which can rotate while KV moves."""

import logging
import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from kvtransfer import Trust, errors
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.rpc.v1 import transport_pb2
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds
from tests.stranger import Stranger, data_connection, described


def methods(*services):
    return [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer secre", "Bearer secrets", ""])
def test_every_call_but_health_needs_the_token(make_source, header):
    services = [*pb.DESCRIPTOR.services_by_name.values()]
    services += reflection_pb2.DESCRIPTOR.services_by_name.values()
    metadata = [] if header is None else [("authorization", header)]
    with grpc.insecure_channel(make_source(trust=Trust("secret")).address) as channel:
        for method in methods(*services):
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method)(b"", metadata=metadata, timeout=30)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


def test_strangers_cannot_hold_threads_through_health(make_source, monkeypatch):
    monkeypatch.setattr("kvtransfer.rpc.server.THREADS", 7)
    source, never = make_source(trust=Trust("secret")), threading.Event()
    with grpc.insecure_channel(source.address) as channel:
        check = channel.stream_unary("/grpc.health.v1.Health/Check")
        for _ in range(8):
            assert check(iter(never.wait, True), timeout=30)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()))
    never.set()
    assert described(source, Trust("secret")).blocks == 4


def test_a_passing_error_does_not_keep_the_old_token(tmp_path, monkeypatch):
    (path := tmp_path / "token").write_text("old")
    trust = Trust(token_file=str(path))
    path.write_text("newer")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", mock.Mock(side_effect=OSError(24, "Too many open files")))
        assert trust.tokens == ("old",)
    assert trust.tokens == ("newer",)


def test_health_fails_during_a_drain_and_kv_still_moves(make_source, make_reader):
    source = make_source(kind=HostedConnector)
    source.drain()
    with grpc.insecure_channel(source.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.NOT_SERVING
    assert make_reader().pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()


@pytest.mark.parametrize("key", [None, b"guess"])
def test_a_data_connection_without_the_key_is_not_heard(make_source, monkeypatch, key):
    """Not even with the ids of a live pull, which is all that a request itself carries."""
    trust = Trust("secret")
    source, heard = make_source(trust=trust), []
    monkeypatch.setattr(
        "kvtransfer.transport.chunks.server.ChunkServer._answer", lambda *call: heard.append(call)
    )
    with Stranger(described(source, trust).data.port, key) as stranger:
        stranger.socket.send(transport_pb2.ChunkRequest(id=1, transport="zmq").SerializeToString())
        assert stranger.was_refused()
    source.close()
    assert not heard


def test_a_reader_with_an_old_key_is_told_so(make_source):
    port = described(make_source()).data
    port.key = b"from before the restart"
    with (
        data_connection(port) as link,
        pytest.raises(errors.PeerUnavailableError, match="another key"),
    ):
        link.open()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_open_the_pool_even_knowing_where_it_is(make_source):
    path = f"/proc/{os.getpid()}/fd/{make_source().cache.file.fd}"
    read = ["head", "-c1", path]
    assert subprocess.run(read, capture_output=True).returncode == 0
    stranger = subprocess.run(read, capture_output=True, user=65534, cwd="/")
    assert b"Permission denied" in stranger.stderr and not stranger.stdout


def test_a_token_rotates_with_no_failed_pull(make_source, make_reader, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"

    def replace(path, *tokens):  # As Kubernetes does.
        (tmp_path / "next").write_text("\n".join(tokens))
        (tmp_path / "next").replace(path)

    replace(theirs, "old-secret"), replace(ours, "old-secret")
    source = make_source(trust=Trust(token_file=str(theirs)))
    reader = make_reader(trust=Trust(token_file=str(ours)), transport="zmq")
    for stage in (["old-secret", "new-secret"], ["new-secret", "old-secret"], ["new-secret"]):
        for path in (theirs, ours):
            earlier = source.offer(TOKENS, TABLES).ticket
            replace(path, *stage)
            for ticket in (earlier, source.offer(TOKENS, TABLES).ticket):
                reader.pull(ticket, TOKENS, TABLES).result()
    assert holds(reader.cache, TABLES, range(40))
    with pytest.raises(errors.UnauthenticatedError) as refusal:
        described(source, Trust("old-secret"))
    assert "token" in caplog.text
    assert "-secret" not in caplog.text + str(refusal.value) + repr(Trust("old-secret"))


@pytest.mark.parametrize("damage", [lambda path: path.write_text("\n"), os.unlink])
def test_a_damaged_token_file_neither_opens_the_door_nor_shuts_it(tmp_path, caplog, damage):
    (path := tmp_path / "token").write_text("secret")
    trust = Trust(token_file=str(path))
    damage(path)
    assert trust.accepts("secret") and not trust.accepts("")
    assert caplog.text.count("keeping the cluster tokens") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["one\ntwo", "one\r\ntwo\r\n", "\n one \t\n\ntwo\n\n", "one\rtwo"])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, encoding, text):
    (path := tmp_path / "token").write_bytes(text.encode(encoding))
    assert Trust(token_file=str(path)).tokens == ("one", "two")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "has 0 tokens"),
        (b"xa\nxb\nxc", "has 3 tokens"),
        (b"\x89\xff\x01xa", "not a text file"),
        ("xaé".encode(), "printable ASCII"),
    ],
)
def test_a_bad_token_file_is_named_and_not_quoted(tmp_path, data, message):
    path = tmp_path / "token"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(errors.ConfigError, match=message) as refusal:
        Trust(token_file=str(path))
    assert str(path) in str(refusal.value) and "xa" not in str(refusal.value).replace(str(path), "")


def test_trust_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TOKEN", "secret")
    monkeypatch.setenv("KVTRANSFER_INSECURE", "Yes")
    assert Trust.from_environment() == Trust("secret", insecure=True)
    assert Trust.from_environment(insecure=False) == Trust("secret")
    with pytest.raises(errors.ConfigError, match="not both"):
        Trust.from_environment(token_file="file")
    monkeypatch.setenv("KVTRANSFER_INSECURE", "perhaps")
    with pytest.raises(errors.ConfigError, match="KVTRANSFER_INSECURE is 'perhaps'"):
        Trust.from_environment()
