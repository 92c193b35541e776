"""The store daemon."""
