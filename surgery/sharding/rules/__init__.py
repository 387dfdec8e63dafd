"""How to plan each family of operations on shards. Importing a module registers its rules."""

from surgery.sharding.rules import (  # noqa: F401
    attention,
    convolution,
    creation,
    indexing,
    joining,
    losses,
    matmul,
    normalization,
    padding,
    pointwise,
    pooling,
    reductions,
    resampling,
    softmax,
    views,
)
