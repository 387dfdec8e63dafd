"""Attention over sharded tokens: Ulysses, ring, and the two together."""
