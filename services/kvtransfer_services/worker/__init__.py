"""The worker daemon: an engine and a connector behind the Worker service."""
