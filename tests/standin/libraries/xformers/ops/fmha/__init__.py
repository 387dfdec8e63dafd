"""xformers: a function over an ``autograd.Function``. It broadcasts neither heads nor a bias."""

import torch
from standin.kernels import Fused, launch

from xformers.ops.fmha.attn_bias import BlockDiagonalMask, LowerTriangularMask


def memory_efficient_attention(
    query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None
):
    tensor = attn_bias if isinstance(attn_bias, torch.Tensor) else getattr(attn_bias, "_bias", None)
    assert query.shape[2:-1] == key.shape[2:-1] == value.shape[2:-1]
    if tensor is not None:
        assert tensor.shape == (query.size(0), *query.shape[2:-1], query.size(1), key.size(1))
        assert tensor.stride(-2) % 8 == 0, "the rows of the bias are not aligned"

    def function(q, k, v, bias=None):
        q, k, v = (x.reshape(*x.shape[:2], -1, x.size(-1)) for x in (q, k, v))
        if isinstance(attn_bias, BlockDiagonalMask):
            return launch(q.squeeze(0), k.squeeze(0), v.squeeze(0), [attn_bias.starts] * 2, scale=scale)
        bias = None if bias is None else bias.reshape(bias.size(0), -1, *bias.shape[-2:])
        return launch(q, k, v, scale=scale, causal=isinstance(attn_bias, LowerTriangularMask), bias=bias, p=p)

    out, _ = Fused.apply(function, query, key, value, *[tensor] * (tensor is not None))
    return out.reshape(*query.shape[:-1], -1)
