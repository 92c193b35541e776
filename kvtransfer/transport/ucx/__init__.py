"""The `ucx` transport, between hosts with RDMA."""
