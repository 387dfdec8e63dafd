"""Pools of ranks on this machine, their workers, and how work is sent to them."""
