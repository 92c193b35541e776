"""gRPC: generated stubs, channels, servers and authentication."""
