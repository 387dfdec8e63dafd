"""A tensor that reports its global shape and holds one rank's piece, and the rules for computing on it."""

from surgery.sharding import rules  # noqa: F401  (fills the rule tables)
