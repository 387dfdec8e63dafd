"""Attention masks that are kept as formulas: how operations build them, and the tensor that has one."""
