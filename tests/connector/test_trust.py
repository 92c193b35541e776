import select
import socket
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvtransfer import Ticket, errors
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from tests.connector.conftest import TABLES, TOKENS


def test_with_one_token_on_both_sides_kv_moves(make_source, make_reader, transport, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TOKEN", "secret\n")
    ticket = make_source(trust=Trust("secret")).offer(TOKENS, TABLES).ticket
    assert b"secret" not in bytes(ticket)
    pull = make_reader(transport=transport).pull(Ticket.from_bytes(bytes(ticket)), TOKENS, TABLES)
    assert pull.result().transport == transport


@pytest.mark.parametrize(
    ("theirs", "ours", "error"),
    [
        ("secret", None, errors.UnauthenticatedError),
        ("secret", "other", errors.InvalidTicketError),
        (None, "secret", errors.InvalidTicketError),
    ],
)
def test_without_the_same_token_nothing_moves(make_source, make_reader, theirs, ours, error):
    offer, reader = (
        make_source(trust=Trust(theirs)).offer(TOKENS, TABLES),
        make_reader(trust=Trust(ours)),
    )
    with pytest.raises(error, match="KVTRANSFER_TOKEN"):
        reader.pull(offer.ticket, TOKENS, TABLES).result()
    reader.close()
    assert not offer.done() and not any(tensor.any() for tensor in reader.cache.tensors)


def test_a_redirected_ticket_dials_nothing(make_source, make_reader):
    ticket = make_source(trust=Trust("secret")).offer(TOKENS, TABLES).ticket
    with (
        socket.create_server(("127.0.0.1", 0)) as trap,
        make_reader(trust=Trust("secret")) as reader,
    ):
        source = replace(ticket.sources[0], address=Address(*trap.getsockname()))
        redirected = replace(ticket, sources=(source,))
        with pytest.raises(errors.InvalidTicketError, match="not signed"):
            reader.pull(redirected, TOKENS, TABLES).result()
        with pytest.raises(errors.InvalidTicketError, match="not signed"):
            reader.renew(redirected)
        reader.release(redirected)
        reader.close()
        assert select.select([trap], [], [], 0)[0] == []


def test_without_a_token_a_ticket_may_name_only_loopback(make_source):
    ticket = make_source(advertise_host="prefill.invalid").offer(TOKENS, TABLES).ticket
    with pytest.raises(errors.InvalidTicketError, match=r"prefill\.invalid:\d+, which is not loop"):
        ticket.check_trusted(Trust())
    ticket.check_trusted(Trust(insecure=True))


def test_listening_beyond_loopback_needs_a_token(make_source):
    with pytest.raises(errors.ConfigError, match=r"KVTRANSFER_TOKEN.*--insecure"):
        make_source(listen="0.0.0.0:0")


def test_a_busy_port_is_named(make_source):
    taken = make_source().address
    with pytest.raises(errors.ConfigError, match=f"{taken}: Address already in use"):
        make_source(listen=taken)
    with pytest.raises(errors.ConfigError, match=f"{taken} for data"):
        make_source(data_port=Address.parse(taken).port)


def test_a_name_with_only_an_ipv6_address_is_reached(make_source, make_reader, transport):
    trust, name = Trust("secret"), "ip6-localhost"
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        assert {found[0] for found in socket.getaddrinfo(name, 1)} == {socket.AF_INET6}
    except (OSError, AssertionError):
        pytest.skip(f"{name} is not this host's name for ::1 alone")
    options = {"trust": trust, "ucx_devices": "lo"}
    reader = make_reader(transport=transport, verify_checksums=True, **options)
    for where in ({"listen": "[::1]:0", "advertise_host": name}, {"listen": f"{name}:0"}):
        ticket = make_source(**where, **options).offer(TOKENS, TABLES).ticket
        assert reader.pull(ticket, TOKENS, TABLES).result().transport == transport


def test_a_name_with_two_families_is_reached_at_the_one_that_listens(make_source, make_reader):
    ticket = make_source(advertise_host="localhost").offer(TOKENS, TABLES).ticket
    assert make_reader(transport="zmq").pull(ticket, TOKENS, TABLES).result().tokens == 40


def test_health_and_reflection_are_served(make_source):
    with grpc.insecure_channel(make_source().address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert health.status == health.SERVING and "kvtransfer.v1.Connector" in services


@pytest.mark.parametrize("address", ["unix:/tmp/x", "unix:x:1", "dns:///a:1", "a", "a:70000", ""])
def test_a_ticket_names_only_a_host_and_a_port(address):
    message = pb.Ticket(tokens=1, sources=[pb.Source(address=address, ttl=1)])
    with pytest.raises(errors.InvalidTicketError, match="malformed"):
        Ticket.from_bytes(message.SerializeToString())


@pytest.mark.parametrize("data", [b"", b"\xff" * 9, b"not a ticket"])
def test_bytes_that_are_no_ticket(data):
    with pytest.raises(errors.InvalidTicketError, match="malformed"):
        Ticket.from_bytes(data)


def test_a_ticket_is_small(make_source):
    assert len(bytes(make_source(trust=Trust("secret")).offer(TOKENS, TABLES).ticket)) < 200
