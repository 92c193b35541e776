"""The OpenAI API in front of prefill and decode workers. Never imports torch.

    in         app -> schema -> generation -> admission -> dispatch -> the workers
    out        writer (detokenizer) -> replies (logprobs) -> responses
    who        discovery -> fleet (compatibility) -> worker
    which one  balancer (index, policy)

Nothing here outlives a request but hints, so any number of routers can serve one fleet.
"""
