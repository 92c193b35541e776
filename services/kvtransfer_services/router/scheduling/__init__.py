"""Decides when a request may start, and which workers take it."""
