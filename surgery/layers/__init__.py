"""Modules that passes put into a model, and that can be used by hand."""
