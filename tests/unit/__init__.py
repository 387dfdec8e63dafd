"""Tests in one process: no ranks and no fresh interpreters. ``make test-unit`` runs them."""
