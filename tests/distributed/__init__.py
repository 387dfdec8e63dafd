"""Tests on real ranks, with models that need only torch."""
