"""Each device's fused attention, with the log-sum-exp that lets blocks of keys be merged.

Tensors are (batch, heads, tokens, features), not empty, with equal heads and features. A mask has
four dims, and is boolean (True attends) or additive. ``causal`` aligns the first query and key. For
a query whose keys are all masked, output and log-sum-exp are undefined. The backward takes the
output and log-sum-exp over all keys, and gives one block's share of the gradients.

The CUDA and NPU kernels' calls follow their operators' schemas. They have never run on a GPU or an NPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten

#: The features are padded to a multiple of this, which the CUDA kernels need.
FEATURE_ALIGNMENT = 8

_NPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NPU_MAX_FEATURES = 512
# In this sparse mode the kernel takes one triangle of a fixed size, and is causal at any length.
_NPU_CAUSAL_MODE, _NPU_CAUSAL_SIZE = 2, 2048


class AttentionKernel(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., Sequence[Tensor]]


def fused_kernel(query: Tensor, mask: Any) -> AttentionKernel | None:
    """The kernel for these operands, if their device has one. Of ``mask`` only the dtype matters."""
    device = query.device.type
    if device == "cpu":
        return AttentionKernel(_cpu_forward, _cpu_backward)
    if device == "cuda" and query.dtype != torch.float64:
        return AttentionKernel(_cuda_forward, _cuda_backward)
    return npu_kernel(query, mask) if device == "npu" else None


def npu_kernel(query: Tensor, mask: Any) -> AttentionKernel | None:
    fits = query.dtype in _NPU_DTYPES and query.size(-1) <= _NPU_MAX_FEATURES
    return (
        AttentionKernel(_npu_forward, _npu_backward)
        if fits and (mask is None or mask.dtype == torch.bool)
        else None
    )


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)


def _cpu_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=_additive(mask, q), scale=scale
    )
    return out, lse


def _cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    grads: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, causal, attn_mask=_additive(mask, q), scale=scale
    )
    return grads


def _cuda_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    bias = _cuda_bias(mask, q, k)
    return _fastest(q, k, v, bias, causal).forward(q, k, v, bias, causal, scale)


def _cuda_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    bias = _cuda_bias(mask, q, k)
    with torch.enable_grad():  # a kernel's backward takes fewer head sizes than its forward
        kernel = _fastest(q.detach().requires_grad_(), k, v, bias, causal)
    return kernel.backward(grad, q, k, v, out, lse, bias, causal, scale)


def _fastest(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> AttentionKernel:
    """The kernel that SDPA prefers: cuDNN from Hopper on, then flash, then the efficient one."""
    operands = cuda.SDPAParams(q, k, v, bias, 0.0, causal, False)
    if cuda.can_use_cudnn_attention(operands) and torch.cuda.get_device_capability(q.device) >= (9, 0):
        return AttentionKernel(_cudnn_forward, _cudnn_backward)
    if cuda.can_use_flash_attention(operands):
        return AttentionKernel(_flash_forward, _flash_backward)
    return AttentionKernel(_efficient_forward, _efficient_backward)


def _cuda_bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The kernels want all four dims, and rows that start at multiples of 16."""
    if (bias := _additive(mask, q)) is None:
        return None
    keys = k.size(2)
    bias = F.pad(bias.to(q.dtype).expand(*bias.shape[:3], keys), (0, -keys % 16)).contiguous()
    return bias[..., :keys].expand(*q.shape[:3], keys)


def _cudnn_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
    return out, lse.view(q.shape[:3])


def _cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    grad, out = (torch.empty_like(q).copy_(x) for x in (grad, out))  # as its forward lays the output out
    lse, no_seed = lse.contiguous()[..., None], q.new_empty((), dtype=torch.int64)
    lengths = None, None, q.size(2), k.size(2)
    grads: Sequence[Tensor] = aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse, no_seed, no_seed, bias, *lengths, 0.0, causal, scale=scale
    )
    return grads


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    return out, lse


def _flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    lengths, no_seed = (None, None, q.size(2), k.size(2)), q.new_empty(2, dtype=torch.uint64)
    grads: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, no_seed, no_seed, scale=scale
    )
    return grads


def _efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
    return out, lse[..., : q.size(2)]


def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    lse = F.pad(lse, (0, -q.size(2) % 32), value=torch.inf).contiguous()
    grad, out = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (grad, out))
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    grads: Sequence[Tensor] = aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, bias, out, lse, no_seed, no_seed, 0.0, [True, True, True, False], causal, scale=scale
    )
    return grads[:3]


def _npu_mask(mask: Tensor | None, causal: bool, q: Tensor, k: Tensor) -> dict[str, Any]:
    """The kernel's options for a mask. Here True drops a key, and queries and keys can't be broadcast."""
    if causal:
        square = torch.ones(_NPU_CAUSAL_SIZE, _NPU_CAUSAL_SIZE, dtype=torch.bool, device=q.device)
        return {"atten_mask": square.triu_(1), "sparse_mode": _NPU_CAUSAL_MODE}
    if mask is None:
        return {}
    batch = q.size(0) if mask.size(1) > 1 else mask.size(0)
    return {"atten_mask": (~mask).expand(batch, -1, q.size(2), k.size(2)).contiguous()}


def _npu_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    out, peak, total, *_ = torch.ops.npu.npu_fusion_attention(
        q, k, v, q.size(1), "BNSD", scale=scale, **_npu_mask(mask, causal, q, k)
    )
    return out, peak[..., 0] + total[..., 0].log()


def _npu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    peak = lse[..., None].expand(*lse.shape, 8).contiguous()  # with a sum of 1, this is the log-sum-exp
    grads: Sequence[Tensor] = torch.ops.npu.npu_fusion_attention_grad(
        q,
        k,
        v,
        grad,
        q.size(1),
        "BNSD",
        softmax_max=peak,
        softmax_sum=torch.ones_like(peak),
        attention_in=out,
        scale_value=scale,
        **_npu_mask(mask, causal, q, k),
    )
    return grads[:3]
