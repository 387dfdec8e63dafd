"""The parts of ``make accelerator-check``."""
