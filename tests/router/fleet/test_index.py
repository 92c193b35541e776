import random

from hypothesis import given
from hypothesis import strategies as st

from kvtransfer.keys import Prompt
from kvtransfer_services.router.fleet.index import Chains, KeySpace, PrefixIndex

SPACE = KeySpace("model", "float32", 2)
PROMPTS = st.lists(st.integers(0, 1), max_size=12)


def chain(tokens, space=SPACE, **context):
    return Chains(Prompt(tokens, **context))[space]


@given(held=st.lists(PROMPTS), expected=st.lists(PROMPTS), gone=st.lists(PROMPTS), asked=PROMPTS)
def test_a_match_is_the_longest_common_prefix_in_whole_blocks(held, expected, gone, asked):
    index = PrefixIndex()
    for tokens in held:
        index.update(chain(tokens).keys)
    forgets = [index.expect(chain(tokens)) for tokens in gone]
    for tokens in expected:
        index.expect(chain(tokens))
    for forget in forgets:
        forget()
    known = [[], *held, *expected]
    longest = max(n for n in range(len(asked) + 1) for each in known if each[:n] == asked[:n])
    assert index.match(chain(asked)) == longest // 2 * 2


@given(PROMPTS, PROMPTS)
def test_a_chain_can_be_continued(prompt, answer):
    assert Chains(Prompt(prompt)).continued(SPACE, answer).keys == chain(prompt + answer).keys


def test_evictions_salts_and_other_dtypes_miss():
    index, tokens = PrefixIndex(), [*range(10)]
    index.update(keys := chain(tokens).keys)
    index.update(evicted=keys[3:])
    assert index.match(chain(tokens)) == 6
    assert index.match(chain(tokens, salt="pepper")) == 0
    assert index.match(chain(tokens, SPACE._replace(dtype="float16"))) == 0


def test_a_full_index_keeps_its_bound_and_still_knows_every_prompt():
    draw, index = random.Random(0), PrefixIndex(capacity=4000)
    prompts = [draw.choices(range(1000), k=1000) for _ in range(60)]
    for tokens in prompts:
        index.update(chain(tokens).keys)
        assert len(index) <= 4000
    assert all(850 <= index.match(chain(tokens)) <= 1000 for tokens in prompts)
    assert all(350 <= index.match(chain(tokens[:500] + [0] * 500)) <= 500 for tokens in prompts)
