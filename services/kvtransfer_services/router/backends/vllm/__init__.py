"""vLLM workers. They read and write the text themselves, so a request passes through whole.

    in     routes -> hints (for the choice) -> relay -> request (what each leg is sent) -> client
    out    reply (what a client is shown)

The worker's half is `kvtransfer.integrations.vllm.describe`.
"""
