"""The floating-point operations in a kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from surgery._torch import OpOverload, named_arguments

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def flops(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Two for each multiply-add of a convolution, a matrix product or an attention. Others have none."""
    if op is _ATTENTION:
        return _attention_flops(*args[:3], causal=named_arguments(op, args, kwargs)["is_causal"])
    if formula := flop_registry.get(op.overloadpacket):
        return int(formula(*args, **kwargs, out_val=result))
    return 0


def _attention_flops(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> int:
    """The kernels skip the scores above the diagonal, which torch's own formula would count."""
    queries, keys = query.size(-2), key.size(-2)
    scores = queries * keys
    if causal:
        side = min(queries, keys)
        scores = side * (side + 1) // 2 + (queries - side) * keys
    return 2 * query.shape[:-2].numel() * scores * (query.size(-1) + value.size(-1))
