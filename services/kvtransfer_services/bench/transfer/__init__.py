"""`kvtransfer bench transfer` and `plan`: one request's KV, moved between two processes."""
