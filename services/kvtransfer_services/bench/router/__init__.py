"""What the router itself costs, against workers that answer at once, and beside `vllm-router`."""
