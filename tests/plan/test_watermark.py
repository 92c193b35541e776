from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from kvtransfer.plan import Watermark

LAYERS, TOKENS = 4, 12
news = st.tuples(st.integers(0, TOKENS), st.none() | st.integers(0, LAYERS), st.booleans())


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(news), st.integers(0, TOKENS))
def test_a_reader_gets_each_cell_once_and_only_after_it_was_filled(history, start):
    mark, seen, filled, read = Watermark(), Watermark(), set(), Counter()
    for tokens, layers, looks in [*history, (TOKENS, None, True)]:
        mark = mark.raised(tokens, layers)
        below = LAYERS if layers is None else layers
        filled |= {(layer, token) for layer in range(below) for token in range(tokens)}
        if looks:
            for part, among in mark.since(seen, range(start, TOKENS)):
                read.update((i, token) for i in range(LAYERS) if i in among for token in part)
            seen = mark
            assert set(read) <= filled
    assert read == {(layer, token): 1 for layer in range(LAYERS) for token in range(start, TOKENS)}
