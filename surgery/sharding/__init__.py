"""A tensor that reports its global shape and holds one rank's shard, and the plans for computing on it."""

from surgery.sharding import checkpointable, dispatch, rules  # noqa: F401  (they give the tensors their behaviour)
