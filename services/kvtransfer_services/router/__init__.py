"""The OpenAI API in front of prefill and decode workers. Never imports torch.

    the door    daemon -> connection -> journal -> guard -> app, all within limits
    embedded    embedded -> schema -> generation -> dispatch (prefilling) -> the workers
                -> writer (detokenizer) -> replies (logprobs) -> responses
    vLLM        vllm/ -> the workers -> responses
    which one   choice: admission, then balancer (index, policy, stored)
    who         discovery -> fleet (compatibility) -> worker
    watching    record -> metrics, operators (page/)

Nothing here outlives a request but hints, so any number of routers can serve one fleet.
"""
