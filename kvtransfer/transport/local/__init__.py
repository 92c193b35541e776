"""The `local` transport, between processes on one host."""
