"""Images through our router. The CPU's environment lacks what vLLM needs to read one."""

import base64
import io

import pytest

from tests.vllm.instances import GpuInstance, routing, started
from tests.vllm.models import write_llava
from tests.vllm.test_agents import KEY, pulling
from tests.vllm.test_router import B, words
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]


def picture(color):
    from PIL import Image

    Image.new("RGB", (32, 32), color).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_an_image_is_handed_over_and_another_is_a_miss(tmp_path):
    import anthropic
    import openai

    model, options = write_llava(tmp_path), ("--served-model-name", "eyes", "--dtype", "float32")
    options += ("--enforce-eager", "--max-model-len", 2048)
    pair = [GpuInstance(model, role, *options) for role in ("kv_producer", "kv_consumer")]
    with started(*pair) as (prefill, decode), routing(model, prefill, decode) as router:

        def ask(server, color, salt="shared"):
            parts = [{"type": "input_image", "image_url": picture(color), "detail": "auto"}]
            parts.append({"type": "input_text", "text": words("eyes", 2 * B)})
            with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
                answer = client.responses.create(
                    input=[{"role": "user", "content": parts}],
                    temperature=0,
                    max_output_tokens=24,
                    stream=True,
                    extra_body={"cache_salt": salt},
                )
                return list(answer)[-1].response.output_text

        with pulling(decode, 2 * B):
            red = ask(router, "red")
        with pulling(decode, 2 * B):
            blue = ask(router, "blue")
        assert prefill.metric("prefix_cache_hits_total") == 0
        assert ask(router, "red") == red != blue
        wait_until(lambda: prefill.metric("prefix_cache_hits_total") >= 2 * B)
        assert [ask(decode, color, "alone") for color in ("red", "blue")] == [red, blue]
        source = {"type": "base64", "media_type": "image/png"}
        image = {"type": "image", "source": source | {"data": picture("green").partition(",")[2]}}
        turn = {"role": "user", "content": [image, {"type": "text", "text": words("eyes", 2 * B)}]}
        with (
            anthropic.Anthropic(base_url=router.url, api_key=KEY) as client,
            pulling(decode, 2 * B),
            client.messages.stream(model="eyes", max_tokens=4, messages=[turn]) as events,
        ):
            assert events.get_final_message().usage.output_tokens
