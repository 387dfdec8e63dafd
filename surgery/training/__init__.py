"""What a training loop needs around a rewritten model: each replica's data, and the state to resume from."""

from surgery.training.loader import ReplicaLoader

__all__ = ["ReplicaLoader"]
