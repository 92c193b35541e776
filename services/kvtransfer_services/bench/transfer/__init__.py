"""`kvtransfer bench transfer`: one request's KV between two processes, by us and by our peers."""
