"""What one kernel costs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from surgery._torch import OpOverload, named_arguments, suggest_memory_format
from surgery._torch.modes import GROUPED_MM

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_CONVOLUTION = torch.ops.aten.convolution.default
_CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default
_REDUCING_IN_PLACE = {torch.ops.aten.mse_loss.default, torch.ops.aten.smooth_l1_loss.default}


def flops(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Two for each multiply-add of a convolution, a matrix product or an attention. Others have none."""
    if op is _ATTENTION:
        return _attention_flops(1, 1, **named_arguments(op, args, kwargs))
    if op is _ATTENTION_BACKWARD:  # it computes the scores again
        return _attention_flops(3, 2, **named_arguments(op, args, kwargs))
    if op is _CONVOLUTION_BACKWARD:
        return _convolution_backward_flops(**named_arguments(op, args, kwargs))
    if formula := flop_registry.get(op.overloadpacket):
        return int(formula(*args, **kwargs, out_val=result))
    return 0


def expert_flops(op: OpOverload, args: tuple[Any, ...]) -> int:
    """Of a grouped product, for which torch has no formula. Every token is taken to have an expert."""
    if op is not GROUPED_MM:
        return 0
    a, b = args[:2]
    return int(2 * (a.shape[-2:] if b.ndim == 2 else a.shape).numel() * b.size(-1))


def workspace(op: OpOverload, args: tuple[Any, ...], result: Any) -> int:
    """An estimate of the bytes that a kernel holds for a moment beside its operands and its result.

    Unless it is channels-last or pointwise, oneDNN copies a convolution's operands into a layout of its
    own, and then the result out of it. Its backward pass holds one such copy at a time.
    """
    if op is not _CONVOLUTION and op is not _CONVOLUTION_BACKWARD:
        return 0
    x, weight = args[:2] if op is _CONVOLUTION else args[1:3]
    if weight.shape[2:].numel() == 1 or suggest_memory_format(x) != torch.contiguous_format:
        return 0
    if op is _CONVOLUTION_BACKWARD:
        return int(max(x.nbytes, args[0].nbytes) + weight.nbytes)
    return int(max(x.nbytes + weight.nbytes, result.nbytes))


def as_allocated(op: OpOverload, args: tuple[Any, ...], like: Any) -> Any:
    """The meta result ``like``, on as large a storage as the kernel leaves it for the backward pass.

    Some losses reduce into the buffer that held a term for each element.
    """
    if op not in _REDUCING_IN_PLACE or like is None or like.ndim:
        return like
    return like.new_empty(max(args[0].numel(), 1)).as_strided((), ())


def _convolution_backward_flops(
    grad_output: Tensor, input: Tensor, weight: Tensor, transposed: bool, output_mask: list[bool], **_: Any
) -> int:
    """Each of the two gradients costs what the convolution did. torch's own formula overlooks groups."""
    forward = 2 * (input if transposed else grad_output).numel() * weight.shape[1:].numel()
    return forward * sum(output_mask[:2])


def _attention_flops(
    key_products: int,
    value_products: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    **_: Any,
) -> int:
    """Causal kernels skip the scores above the diagonal, which torch's own formula would count."""
    queries, keys = query.size(-2), key.size(-2)
    scores = queries * keys
    if is_causal:
        side = min(queries, keys)
        scores = side * (side + 1) // 2 + (queries - side) * keys
    features = key_products * query.size(-1) + value_products * value.size(-1)
    return 2 * query.shape[:-2].numel() * scores * features
