"""What all daemons share: settings, logs, metrics, health checks and shutdown."""
