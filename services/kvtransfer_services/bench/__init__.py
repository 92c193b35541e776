"""Benchmarks. Each measures its limit in the same run, and verifies what it moved."""
