"""What a ticket is bound to, for SGLang's own requests."""

from array import array

import pytest
import torch
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from kvtransfer.integrations.sglang.identity import prompt_of, stored_prompt

pytestmark = pytest.mark.sglang


def with_image(shade):
    image = MultimodalDataItem(modality=Modality.IMAGE, feature=torch.full((4, 4), shade))
    image.set_pad_value()
    req = Req("id", "", array("q", [1, *image.pad_values, 2]), SamplingParams())
    req.multimodal_inputs = MultimodalInputs(mm_items=[image])
    return req


def test_a_ticket_is_bound_to_its_image_and_the_store_takes_none():
    dark, same, light = (prompt_of(with_image(shade)).digest for shade in (0.0, 0.0, 1.0))
    assert dark == same != light
    req = with_image(0.0)
    assert stored_prompt(req, req.origin_input_ids) is None
