"""What operators see: request records, metrics, probes and the status page."""
