"""The reader's side of a transfer: pulls, and the connections that they read through."""
