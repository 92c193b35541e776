"""Replays a trace of requests in simulated time, through the router's own policy and index."""
