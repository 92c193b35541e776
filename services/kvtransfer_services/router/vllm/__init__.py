"""vLLM workers. They read and write the text themselves, so a request passes through whole.

routes -> relay (request: what each leg is sent; reply: what a client is shown) -> client
"""
