"""What a transfer between two deployments would do, worked out before either exists."""
