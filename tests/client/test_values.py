"""Values survive the wire, whether or not their optional fields are set."""

import pytest

from kvtransfer import Handoff, KVLayout, Part, Report, Sampling, WorkerInfo

LAYOUT = KVLayout.from_parts("m", [Part(0, "k", 2, 8, "float16", window=32)])
INFO = WorkerInfo(
    role="decode",
    layout=LAYOUT,
    max_model_len=1,
    blocks_total=2,
    blocks_in_use=3,
    leases=4,
    requests_total=5,
    prompt_tokens_computed=6,
    tokens_pulled=7,
    pull_failures={"lease_lost": 8},
    fallbacks={"local": 9},
    incarnation="a",
    max_requests=10,
    allow_lossy=True,
    other_ranks=(LAYOUT,),
)


@pytest.mark.parametrize(
    "value",
    [
        Sampling(),
        Sampling(max_tokens=3, top_p=0.5, seed=0, logprobs=0, logit_bias={7: -1.5}),
        Handoff("local"),
        Handoff("disaggregated", "zmq", 1, 2, 0.5),
        INFO,
        Report(info=INFO, stored=[1], evicted=[2], draining=True),
    ],
)
def test_a_value_is_read_back_as_it_was_sent(value):
    sent = value.to_proto()
    assert type(value).from_proto(type(sent).FromString(sent.SerializeToString())) == value


def test_a_sampling_from_another_language_may_leave_fields_out():
    assert Sampling.from_proto(type(Sampling().to_proto())()) == Sampling()


def test_counters_are_plain_dicts():
    assert type(WorkerInfo.from_proto(INFO.to_proto()).pull_failures) is dict
