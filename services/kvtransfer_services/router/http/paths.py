"""The routes that clients may call. Any other route of an engine, such as /sleep, never passes."""

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

GENERATING = {COMPLETIONS: "cmpl", CHAT: "chatcmpl", RESPONSES: "resp", MESSAGES: "msg"}
"""These go through prefill and decode. Each has its prefix for a request's id."""

UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")
COMPUTING = (
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/generative_scoring"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/v1/decisions", "/v1/systemone"),
    *(f"{CHAT}/batch", "/cohere/v2/chat", "/inference/v1/generate", "/invocations", *UPLOADS),
)
"""These run the model on one worker, and wait in the queue for it."""

TOKENIZE, DETOKENIZE, COUNT_TOKENS = "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"
LIGHT = (
    *(TOKENIZE, DETOKENIZE, COUNT_TOKENS),
    *(f"{path}/render" for path in GENERATING),
    *(f"{path}/derender" for path in (COMPLETIONS, CHAT)),
)
"""These need only one worker's API."""
LIGHT_GETS = ("/version", "/tokenizer_info", "/inference/v1/render_fingerprint")

_CLIENTS = frozenset((*COMPUTING, *LIGHT, *LIGHT_GETS))


def is_for_clients(path: str) -> bool:
    return path.startswith("/v1/") or path in _CLIENTS
