"""Usage: relay.py HOST PORT TARGET_PORT kv|framing SEED. Passes TCP on, and flips bytes of it."""

import asyncio
import random
import sys
from contextlib import closing, suppress

_SMALL = 512
"""A handshake, a request, or a reply's framing and header, all fit in this."""


def _aim(size, part):
    """Where in a piece of that size a byte is to be flipped, if anywhere."""
    if part == "kv" and size > _SMALL and random.random() < 0.3:
        return random.randrange(_SMALL, size)
    if part == "framing" and random.random() < 0.1:
        return random.randrange(size if size <= _SMALL else 32)
    return None


async def _damage(reader, writer, part):
    with closing(writer), suppress(OSError):
        while piece := bytearray(await reader.read(1 << 18)):
            if (at := _aim(len(piece), part)) is not None:
                piece[at] ^= random.randrange(1, 256)
                print(end="!", flush=True)
            writer.write(piece)
            await writer.drain()


async def _serve(host, port, target, part, seed):
    async def relay(near_in, near_out):
        far_in, far_out = await asyncio.open_connection(host, target)
        await asyncio.gather(_damage(near_in, far_out, part), _damage(far_in, near_out, part))

    random.seed(seed)
    server = await asyncio.start_server(relay, host, port)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
