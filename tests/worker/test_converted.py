"""KV that came in another dtype serves its own worker, and never passes for the original."""

from tests.checkpoints import random_prompt

B = 16
PROMPT = random_prompt(4 * B + 3)


def offered(node, prompt):
    with node.client.offer_cached(prompt) as ticket:
        return ticket.tokens if ticket else 0


def test_only_the_blocks_before_the_converted_ones_go_onward(start):
    prefill, decode = start("prefill", dtype="bfloat16"), start("decode", num_blocks=8)
    decode.decode(PROMPT[: B + 1], count=1)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).handoff.tokens == 3 * B + 2
    computed = decode.info.prompt_tokens_computed
    decode.decode(longer := [*PROMPT, *random_prompt(2 * B)], count=1)
    assert decode.info.prompt_tokens_computed - computed == 2 * B + 3
    assert offered(decode, longer) == B

    decode.decode(other := random_prompt(8 * B - 2), count=1)  # It reuses every block.
    assert offered(decode, other) == 7 * B


def test_prefill_computes_a_prefix_that_it_would_have_to_convert(start):
    holder, prefill = start("decode", dtype="bfloat16"), start("prefill")
    holder.decode(PROMPT, count=1)
    with (
        holder.client.offer_cached(PROMPT) as prefix,
        prefill.client.prefill(PROMPT, prefix) as call,
    ):
        call.wait()
        assert (call.cached_tokens, prefill.info.prompt_tokens_computed) == (0, len(PROMPT))
