"""Benchmarks of the embedded engine, each against a peer or a limit in the same run."""
