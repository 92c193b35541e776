"""How much one client, and all of them together, can make a router hold."""

MAX_BODY_BYTES = 32 << 20
"""The largest body. A million tokens take 8 MB as ids, and about as much as escaped text."""
MAX_VALUES = 1 << 22
"""The values in one body. Once parsed, a number takes 40 bytes, however short it was."""
MAX_OBJECTS = 1 << 18
"""The strings, lists and objects in one body, each of which takes far more than a number."""
SMALL_BODY_BYTES = 32 << 10
MAX_HELD_BYTES = 256 << 20
"""The bytes of all bodies in progress, each counted beyond its small start, so that large ones
cannot keep small ones out. That is some 50 million tokens, more than a router's pools hold."""

MAX_CHOICES = 4096
MAX_SETTING_ITEMS = 1024
"""The items in `stop_token_ids`, `logit_bias` and `cache_salt`, which every prompt copies."""

MAX_CONNECTIONS = 8192
MAX_HEAD_BYTES = 32 << 10
MAX_HEADERS = 128
CLIENT_SECONDS = 60.0
"""The time for a request to arrive whole, and for a client to read any of its answer."""
