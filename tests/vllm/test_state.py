"""Recurrent state, on vLLM's real scheduler and allocator.

Every step compares the state that it goes on from with the true one for its rank.
"""

from contextlib import ExitStack
from unittest import mock

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvtransfer import Prompt
from kvtransfer.client.values import ticket_params
from kvtransfer.transport import Sink
from tests.checkpoints import random_prompt
from tests.vllm import legs, recurrent
from tests.vllm.engines import Engine, counts
from tests.vllm.legs import counting, finish, offered, second_leg
from tests.vllm.recurrent import hybrid

pytestmark = pytest.mark.vllm

DELTA = {"layers": hybrid(recurrent.DeltaNet)}
PROMPT = random_prompt(120)
TOKEN_BYTES = 2 * 4 * 32 * 2
STATE_BYTES = 3 * (3 * 80 + 8 * 6 * 4) * 2
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
DRAFTS = {"arguments": {"speculative_config": NGRAM}, "block": 32}


def hand_over(model, source, target, lengths=(3, 131, 330)):
    return legs.hand_over(model, source, target, lengths)


@pytest.mark.parametrize(
    ("source", "target"),
    [({"tp": 4, "conv": "DS"}, {"tp": 2, "block": 32}), ({"block": 32}, {"tp": 4, "conv": "DS"})],
    ids=["fewer ranks", "more ranks"],
)
@pytest.mark.parametrize(
    "kind", ["Mamba2", "OneGroupMamba2", "DeltaNet", "Kda", "Linear", "ShortConv"]
)
def test_each_kind_moves_between_unlike_tp_blocks_and_orders(gqa, kind, source, target):
    layers = {"layers": hybrid(getattr(recurrent, kind))}
    hand_over(gqa, source | layers, target | layers, [3, 33, 34, 330])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({"caching": False}, {}),
        ({"chunk": 48}, {"caching": False, "tp": 2}),
        ({"pp": 4}, {"pp": 2, "tp": 2}),
        ({"block": 64, "kernel_block": 16, "order": "LBHNC"}, {"transport": "zmq"}),
        ({"block": 64, "kernel_block": 32}, {"block": 32, "kernel_block": 16}),
        ({"block": 64, "kernel_block": 16, "transport": "ucx"}, {"transport": "ucx", "tp": 2}),
        ({"order": "BLHNC"}, {"conv": "DS", "verify_checksums": True}),
        (DRAFTS, DRAFTS | {"tp": 2}),
        ({}, DRAFTS | {"conv": "DS"}),
        (DRAFTS | {"caching": False}, {}),
    ],
    ids=str,
)
def test_only_the_state_and_the_tokens_move(gqa, source, target):
    lengths = [3, 33, 34, 64, 65, 66, 330]
    moved = hand_over(gqa, source | DELTA, target | DELTA, lengths)
    assert [each["bytes"] for each in moved] == [
        (length - 1) * TOKEN_BYTES + STATE_BYTES for length in lengths
    ]


def test_between_like_ranks_a_layers_state_is_one_fragment(gqa):
    with mock.patch.object(Sink, "copy", autospec=True, side_effect=Sink.copy) as copy:
        hand_over(gqa, DELTA, DELTA, [3])
    copies = [each for call in copy.call_args_list for each in call.args[1]]
    sizes = [size for each in copies for size in each.fragments()[2]]
    assert sorted(sizes) == [*[STATE_BYTES // 3] * 3, 2 * TOKEN_BYTES]


def test_kda_beside_mla(latent):
    both = {"layers": hybrid(recurrent.Kda, every=3)}
    split = both | {"backend": "FLASHMLA", "block": 128, "kernel_block": 64, "tp": 2}
    whole = both | {"backend": "TRITON_MLA", "tp": 4}
    hand_over(latent, split, whole)
    hand_over(latent, whole, split)


def test_a_model_with_no_attention(gqa):
    layers = {"layers": hybrid(recurrent.Mamba2, every=5)}
    hand_over(gqa, layers | {"tp": 2}, layers)


def test_a_state_that_every_rank_has_whole_moves_between_unlike_tp(gqa):
    layers = {"layers": hybrid(recurrent.WholeConv)}
    hand_over(gqa, layers | {"tp": 2}, layers | {"tp": 4, "block": 32})


def test_a_state_whose_sharding_is_not_declared_moves_only_to_its_like(gqa):
    ours = {"layers": hybrid(recurrent.ScaledMamba2), "tp": 2}
    hand_over(gqa, ours, ours | {"block": 32})
    with Engine(gqa, **ours) as prefill:
        for other in ({"tp": 4}, {"tp": 1}, {"conv": "DS"}):
            with Engine(gqa, **ours | other) as decode:
                assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "recomputed"
                assert counts(decode, "pull_failures") == {"incompatible_layouts": 1}


def test_a_state_converts_to_a_wider_dtype_and_is_then_never_offered(engine):
    wider = {"arguments": {"mamba_ssm_cache_dtype": "float32"}}
    prefill, both, own = engine(**DELTA), engine(tp=2, **DELTA | wider), random_prompt(120, "own")
    both.decode(own)
    assert both.decode(PROMPT[:113], prefill.prefill(PROMPT[:113]))["route"] == "disaggregated"
    assert "ticket" not in both.prefill(PROMPT)
    assert prefill.decode(own, both.prefill(own))["route"] == "recomputed"  # It may not narrow.


def test_a_last_step_that_is_padded_with_drafts_offers_the_prompts_state(gqa):
    prompt = random_prompt(66)
    with Engine(gqa, **DELTA | DRAFTS) as prefill, Engine(gqa, **DELTA) as decode:
        prefill.decode(prompt[:65], max_tokens=1)
        with mock.patch.object(prefill, "_forward", wraps=prefill._forward) as forward:
            params = prefill.prefill(prompt)
        assert {call.args[3:] for call in forward.call_args_list} == {(4, 3)}
        assert decode.decode(prompt, params)["tokens"] == 65


def test_the_check_notices_another_prompts_state(gqa):
    with Engine(gqa, **DELTA) as prefill, Engine(gqa, **DELTA) as decode:
        layer = prefill.ranks[0].modules["model.layers.1.mixer"]
        true_states = layer._true_states
        layer._true_states = lambda seed: true_states(seed + 1)
        params = prefill.prefill(PROMPT)
        with pytest.raises(AssertionError, match=r"layers\.1\.mixer has wrong KV"):
            decode.decode(PROMPT, params)


@pytest.mark.parametrize("ours", [{}, {"caching": False}, {"tp": 2, "pp": 2}], ids=str)
def test_attention_lands_while_prefill_computes_and_the_state_at_its_end(engine, ours):
    prefill, decode = engine(chunk=48, **DELTA | ours), engine(**DELTA)
    with counting() as landed:
        first = prefill.early(PROMPT)
        prefill.step()
        second = second_leg(prefill, decode, PROMPT)
        decode.until(lambda: landed() == 48 * TOKEN_BYTES)
        assert (prefill.computed[first], decode.computed[second]) == (48, 0)
        assert finish(prefill, decode, second)["bytes"] == 119 * TOKEN_BYTES + STATE_BYTES
    assert prefill.computed[first] == 119


@pytest.mark.parametrize("chunk", [200, 64])
def test_no_state_leaves_while_the_last_step_runs(engine, chunk):
    both = {"layers": hybrid(recurrent.DeltaNet, every=2), "caching": False}
    prefill, decode, names = engine(chunk=chunk, **both), engine(**both), []

    def on_layer(name):
        names.extend([] if names else [second_leg(prefill, decode, PROMPT)])
        if "layers.3" in name and prefill.requests[first].num_computed_tokens == 119:
            before = 119 // chunk * chunk  # The second layer has those of the earlier chunks.
            decode.until(lambda: landed() == (118 + before) * TOKEN_BYTES)
            names.append(name)

    with counting() as landed:
        prefill.on_layer = on_layer
        prefill.finish(first := prefill.early(PROMPT))
        assert finish(prefill, decode, names[0])["route"] == "disaggregated"
    assert len(names) == 2


def test_the_router_gets_the_whole_prompt_and_a_ticket_for_all_but_its_last_token(engine):
    prefill = engine(**DELTA)
    name = prefill.early(PROMPT, max_tokens=9)
    prefill.finish(name)
    offer = prefill.router.offers.get()
    ticket = prefill.router.ticket_of(offer)
    assert (list(offer.tokens), ticket.prompt_digest) == (PROMPT, Prompt(PROMPT[:-1]).digest)
    assert (prefill.computed[name], prefill.requests[name].num_output_tokens) == (119, 1)
    other = [PROMPT[0] + 1, *PROMPT[1:]]
    assert engine(**DELTA).decode(other, ticket_params(ticket))["route"] == "recomputed"


def test_a_ticket_is_of_no_use_to_a_prompt_that_ends_with_it(engine):
    prefill, decode = engine(**DELTA), engine(**DELTA)
    assert decode.decode(PROMPT[:-1], prefill.prefill(PROMPT))["route"] == "local"
    assert not counts(decode, "pull_failures")


def test_a_prompt_that_cannot_be_shortened_is_not_offered(engine):
    prefill = engine(**DELTA)
    image = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(110, 10))
    scored = {"prompt_logprobs": 0}, {"prompt_logprob_token_ids": [5]}
    uncut = {"mm_features": [image]}, *({"sampling": each} for each in scored)
    for prompt, fields in [([5, 6], {}), *((PROMPT, each) for each in uncut)]:
        name = prefill.add(prompt, {"do_remote_decode": True}, **fields)
        assert prefill.requests[name].num_prompt_tokens == len(prompt)
        prefill.abort(name)
    assert "ticket" not in prefill.prefill([5, 6])


def test_a_prefill_that_goes_on_takes_its_offer_back(engine):
    prefill = engine(**DELTA)
    name = prefill.add(PROMPT, {"do_remote_decode": True})
    prefill.requests[name].max_tokens = 3
    assert "ticket" not in prefill.finish(name)


@pytest.mark.parametrize("shared", [96, 112])
def test_the_state_is_pulled_after_a_cache_hit_on_either_side(engine, shared):
    prefill, decode = engine(**DELTA), engine(**DELTA)
    for each in (prefill, decode):
        each.decode(PROMPT[: shared + 1], max_tokens=1)
    first = prefill.add(PROMPT, {"do_remote_decode": True})
    moved = decode.decode(PROMPT, prefill.finish(first))
    assert prefill.computed[first] == moved["tokens"] == 119 - shared
    assert moved["bytes"] == (119 - shared) * TOKEN_BYTES + STATE_BYTES


@pytest.mark.parametrize("length", [113, 114, 120])
def test_what_a_hand_off_leaves_in_both_caches_is_right(engine, length):
    prefill, decode = engine(**DELTA), engine(**DELTA)
    prompt = PROMPT[:length]
    for _ in range(2):
        assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "disaggregated"
    for each in (prefill, decode):
        for later in (prompt, prompt[:100], prompt[:-1] + random_prompt(30)):
            each.decode(later)


def test_the_samples_of_one_call_are_right(engine):
    prefill, decode = engine(**DELTA), engine(**DELTA)
    params = prefill.prefill(PROMPT)
    names = [decode.add(PROMPT, params) for _ in range(3)]
    routes = [decode.finish(name)["kv_transfer"]["route"] for name in names]
    assert routes == ["disaggregated", "local", "local"]


@pytest.mark.parametrize("end", ["preempt", "abort"])
def test_a_prefill_that_ends_between_chunks_leaves_decode_to_compute(engine, end):
    prefill, decode = engine(chunk=48, **DELTA), engine(**DELTA)
    first = prefill.early(PROMPT)
    prefill.step()
    second = second_leg(prefill, decode, PROMPT)
    getattr(prefill, end)(first)
    assert finish(prefill, decode, second)["route"] == "recomputed"
    if end == "preempt":
        assert decode.decode(PROMPT, prefill.finish(first))["route"] == "disaggregated"


def test_no_state_is_copied_into_the_blocks_of_a_lease_that_has_ended(engine):
    prefill = engine(chunk=48, **DELTA)
    first = prefill.early(PROMPT)
    prefill.until(lambda: prefill.computed[first] == 112)  # The next step is its last.
    state = prefill.scheduler.connector._adapter._requests[first]
    state.offer.revoke()
    spares = list(state.spares.values())
    prefill.scheduler.connector._adapter._blocks.pin([spares])  # As another request might.
    prefill.finish(first)
    assert len(spares) == 3 and not prefill.ranks[0].views["model.layers.0.mixer"][spares].any()
    pool = prefill.scheduler.kv_cache_manager.block_pool
    pool.free_blocks([pool.blocks[each] for each in spares])


@pytest.mark.parametrize("blocks", [19, 28, 40])
def test_a_full_pool_never_preempts_a_prefill_whose_ticket_has_left(engine, blocks):
    prefill, decode = engine(chunk=48, blocks=blocks, **DELTA), engine(blocks=16, **DELTA)
    prompts = [random_prompt(20 + seed * 37 % 100, seed) for seed in range(20)]
    for prompt in prompts:
        prefill.early(prompt)

    def route():
        prefill.step()
        while not prefill.router.offers.empty():
            offer = prefill.router.offers.get()
            decode.add(offer.tokens, ticket_params(prefill.router.ticket_of(offer)))
        return len(decode.replies) == len(prompts)

    decode.until(route)
    assert {each["kv_transfer"]["route"] for each in decode.replies.values()} == {"disaggregated"}
    prefill.drain()
    assert prefill.scheduler.kv_cache_manager.watermark_blocks == 0


def test_a_next_turn_pulls_the_state_that_decode_holds(engine):
    prefill, decode = engine(role="kv_producer", **DELTA), engine(tp=2, **DELTA)
    decode.decode(PROMPT)
    decode.drain()
    turn = PROMPT + [7] * 3 + random_prompt(50)
    with ExitStack() as stack:
        first = prefill.early(turn, offered(stack, decode, turn))
        assert finish(decode, prefill, first)["tokens"] == 112
    assert finish(prefill, decode, second_leg(prefill, decode, turn))["tokens"] == len(turn) - 113


def test_a_repeated_prompt_does_not_pull_a_state_that_is_past_its_prefill(engine):
    prefill, decode, prompt = engine(**DELTA), engine(**DELTA), PROMPT[:113]
    decode.decode(prompt)
    decode.drain()
    with ExitStack() as stack:
        ticket = offered(stack, decode, prompt)
        first = prefill.early(prompt, ticket)
        assert (ticket.tokens, finish(decode, prefill, first)["route"]) == (112, "local")
    assert finish(prefill, decode, second_leg(prefill, decode, prompt))["route"] == "disaggregated"


def test_a_cached_state_is_not_offered_while_a_request_holds_it(engine):
    decode = engine(chunk=112, **DELTA)
    ours = decode.scheduler.connector._adapter
    decode.decode([5])
    name = decode.add(PROMPT)
    asked = ours.offer_cached(Prompt(PROMPT))
    decode.step()
    assert decode.computed[name] == 112 and asked.result() is None
