"""What kvtransfer knows of a model: its checkpoint, its identity, and what it caches."""
