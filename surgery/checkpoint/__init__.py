"""Saving and loading safetensors checkpoints, however the weights are split."""

from surgery.checkpoint.empty import empty_weights
from surgery.checkpoint.loading import load_checkpoint
from surgery.checkpoint.saving import save_checkpoint

__all__ = ["empty_weights", "load_checkpoint", "save_checkpoint"]
