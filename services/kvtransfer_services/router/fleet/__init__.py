"""The workers behind a router: where they are, whether they fit, and what they cache."""
