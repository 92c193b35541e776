"""What identifies a model: its fingerprint, and the hash of its weights."""
