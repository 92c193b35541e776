"""A cluster of processes on this machine, as `up`, `demo` and some benchmarks start it."""
