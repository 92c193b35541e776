"""The embedded engine: paged KV and continuous batching, in one process on one device."""
