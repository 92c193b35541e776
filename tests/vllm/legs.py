"""Drives a request's two legs on a pair of `Engine`s."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from kvtransfer.client.values import ticket_params
from kvtransfer.connector.reader.task import PullTask
from tests.checkpoints import random_prompt
from tests.vllm.engines import Engine


def hand_over(model, source, target, lengths=(2, 131, 330)):
    """Each prompt's handoff. All were pulled whole, and nothing is left."""
    handoffs = []
    with Engine(model, **source) as prefill, Engine(model, **target) as decode:
        for length in lengths:
            prompt = random_prompt(length)
            name = decode.add(prompt, prefill.prefill(prompt), max_tokens=1)
            handoffs.append(decode.finish(name)["kv_transfer"])
            assert (handoffs[-1]["route"], decode.computed[name]) == ("disaggregated", 1), length
        prefill.drain()
        decode.drain()
    return handoffs


@contextmanager
def counting():
    """Gives a function that returns how many bytes have landed, in any pull."""
    landed, read = [], PullTask._read

    async def count(self, rank, moves, sink):
        await read(self, rank, moves, sink)
        landed.extend(move.nbytes for move in moves)

    with mock.patch.object(PullTask, "_read", count):
        yield lambda: sum(landed)


def second_leg(prefill, decode, prompt, **fields):
    name = decode.add(prompt, ticket_params(prefill.router.ticket()), **fields)
    decode.step()
    return name


def offered(stack, decode, prompt):
    """The ticket for what decode's prefix cache has of a prompt, which `stack` keeps open."""
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(stack.enter_context, decode.router.offer_cached(prompt))
        decode.until(asked.done)
    return asked.result()


def finish(prefill, decode, name):
    decode.until(lambda: prefill.step() or name in decode.replies)
    return decode.replies[name]["kv_transfer"]
