"""How transformers and diffusers name, describe and convert the files of a checkpoint."""
