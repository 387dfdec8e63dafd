"""``fuse_attention`` before the passes that shard attention."""

import pytest
import torch
from helpers import check_passes
from support.fuse_attention import Batched, Einsum, InPlace, Operators, padding_mask

from surgery import apply_passes


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sharding", ["ulysses", "ring"])
def test_fused_attention_is_resharded(sharding):
    for cls in Operators, InPlace, Einsum, Batched:
        check_passes(
            cls().eval(), ["fuse_attention", sharding], torch.randn(2, 7, 8), kwargs={"mask": padding_mask()}
        )
    with pytest.raises(ValueError, match="fuse_attention must be applied before"):
        apply_passes(Operators(), [sharding, "fuse_attention"])
