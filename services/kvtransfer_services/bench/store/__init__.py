"""`kvtransfer bench store`."""
