"""Keeps KV in one canonical form: in memory, on disk, and in a distributed backend."""
