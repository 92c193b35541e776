"""The models that the engine runs. Attributes are named as checkpoints name their tensors."""
