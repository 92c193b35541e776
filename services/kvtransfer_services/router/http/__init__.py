"""The HTTP server: connections, limits, authentication, errors and streamed responses."""
