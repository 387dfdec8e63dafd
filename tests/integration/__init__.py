"""Tests with other libraries, the command line, notebooks, torchrun and ``torch.compile``."""
