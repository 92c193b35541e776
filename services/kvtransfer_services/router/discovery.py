"""From what an operator lists to the addresses of workers."""

import asyncio
import ipaddress
import socket

from kvtransfer.rpc.trust import Address


def is_name(target: Address) -> bool:
    """Whether it may stand for many workers. `localhost` is one, in whichever family it listens."""
    try:
        ipaddress.ip_address(target.host)
    except ValueError:
        return not target.is_loopback
    return False


async def resolve(target: Address) -> list[str]:
    """Every IPv4 and IPv6 address of a name, each with the name's port. Raises OSError."""
    try:
        found = await asyncio.to_thread(
            socket.getaddrinfo, target.host, target.port, type=socket.SOCK_STREAM
        )
    except UnicodeError as error:  # How Python refuses an empty or overlong label.
        raise OSError(str(error)) from None
    return sorted({str(Address(str(where[0]), target.port)) for *_, where in found})
