"""Matching modules, editing them, and taking the edits back. Knows nothing of sharding."""
