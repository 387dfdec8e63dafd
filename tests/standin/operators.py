"""The operators in which torch_npu differs from torch on CUDA and on the CPU.

- ``native_dropout`` returns its mask flat, with one bit for each element.
- ``matmul`` and ``repeat_interleave`` are not decomposed, and have backward operators of their own.
- ``scaled_dot_product_attention`` calls ``npu_fusion_attention``, which is tagged as random and takes
  ``keep_prob``. True in its mask drops a key, and its scale is 1 by default.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

from standin.device import KEY, launch, library

aten = torch.ops.aten

_WINDOW = "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_LAST = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    "bool gen_mask_parallel=True, bool sync=False"
)
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_ATTENTION = (
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    f"{_MASKS}, float scale=1., float keep_prob=1., {_WINDOW}, {_LAST}) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
_ATTENTION_GRAD = (
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    f"str input_layout, *, {_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, "
    "Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., float keep_prob=1., "
    f"{_WINDOW}, int seed=0, int offset=0, int numels=0, {_LAST}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_REPEAT_GRAD = (
    "repeat_interleave_backward_int(Tensor input_grad, Tensor self, SymInt repeats, int? dim=None) -> Tensor"
)

_ATTENTION_DTYPES = torch.float16, torch.bfloat16, torch.float32
_MAX_FEATURES = 512
# In this sparse mode the mask is one triangle of a fixed size, and attention is causal at any length.
_CAUSAL_MODE, _CAUSAL_SIZE = 2, 2048


def register():
    npu, overrides = library("npu", "DEF"), library("aten")
    npu.define(_ATTENTION, tags=[torch.Tag.nondeterministic_seeded])
    npu.define(_ATTENTION_GRAD)
    npu.define(_REPEAT_GRAD)
    own = {
        torch.ops.npu.npu_fusion_attention.default: _attention,
        torch.ops.npu.npu_fusion_attention_grad.default: _attention_grad,
        torch.ops.npu.repeat_interleave_backward_int.default: _repeat_interleave_backward,
    }
    for op, function in own.items():
        npu.impl(op, partial(launch, op, function), KEY)
        npu.impl(op, function, "Meta")
    npu.impl("npu_fusion_attention", _attention_with_autograd, "Autograd")

    for op, function in {
        aten.native_dropout.default: _dropout,
        aten.native_dropout_backward.default: _dropout_backward,
        aten.matmul.default: torch.matmul,  # with a kernel here, autograd calls matmul_backward
        aten.matmul_backward.default: _matmul_backward,
        aten.repeat_interleave.self_int: torch.repeat_interleave,
    }.items():
        overrides.impl(op, partial(launch, op, function), KEY)
    overrides.impl("repeat_interleave.self_int", _repeat_interleave_with_autograd, f"Autograd{KEY}")
    for key in KEY, f"Autograd{KEY}":
        overrides.impl("scaled_dot_product_attention", _scaled_dot_product_attention, key)


def _dropout(x, p, train):
    out, mask = torch.native_dropout(x.contiguous(), p, train)
    bits = F.pad(mask.flatten(), (0, -mask.numel() % 128)).view(-1, 8)
    return out, (bits << torch.arange(8)).sum(1).to(torch.uint8)


def _dropout_backward(grad, mask, scale):
    if mask.dtype != torch.uint8 or mask.shape != (math.ceil(grad.numel() / 128) * 16,):
        raise RuntimeError(
            f"this is not the packed mask of {grad.numel()} elements: {mask.dtype} {mask.shape}"
        )
    bits = (mask[:, None] >> torch.arange(8)) & 1
    return grad * bits.flatten()[: grad.numel()].view(grad.shape) * scale


def _matmul_backward(grad, left, right, wanted):
    shapes = left.shape, right.shape
    if right.ndim == 1:
        grad, right = grad.unsqueeze(-1), right.unsqueeze(-1)
    if left.ndim == 1:
        grad, left = grad.unsqueeze(-2), left.unsqueeze(-2)
    return (
        (grad @ right.mT).sum_to_size(left.shape).reshape(shapes[0]) if wanted[0] else None,
        (left.mT @ grad).sum_to_size(right.shape).reshape(shapes[1]) if wanted[1] else None,
    )


def _repeat_interleave_backward(grad, x, repeats, dim=None):
    if dim is None:
        return grad.reshape(*x.shape, repeats).sum(-1)
    dim %= x.ndim
    return grad.unflatten(dim, (x.size(dim), repeats)).sum(dim + 1)


class _RepeatInterleave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, repeats, dim):
        ctx.save_for_backward(x)
        ctx.options = repeats, dim
        with torch._C._AutoDispatchBelowAutograd():
            return aten.repeat_interleave.self_int(x, repeats, dim)

    @staticmethod
    def backward(ctx, grad):
        with torch._C.DisableTorchFunction():
            return (
                torch.ops.npu.repeat_interleave_backward_int(grad, *ctx.saved_tensors, *ctx.options),
                None,
                None,
            )


def _repeat_interleave_with_autograd(x, repeats, dim=None, *, output_size=None):
    with torch._C.DisableTorchFunction():
        return _RepeatInterleave.apply(x, repeats, dim)


def _logits(q, k, head_num, input_layout, mask, scale, sparse_mode):
    """Within the kernel's documented conditions."""
    assert input_layout == "BNSD" and q.size(1) == head_num and q.size(3) <= _MAX_FEATURES
    assert q.dtype == k.dtype and q.dtype in _ATTENTION_DTYPES and q.numel() and k.numel()
    batch, size = q.size(0), (q.size(2), k.size(2))
    if sparse_mode == _CAUSAL_MODE:
        assert mask.shape == (_CAUSAL_SIZE, _CAUSAL_SIZE)
        mask = mask[: size[0], : size[1]]
        assert mask.is_meta or mask.equal(torch.ones_like(mask).triu(1))
    logits = q.float() @ _for_each_head(k, head_num).mT * scale
    if mask is None:
        return logits
    assert mask.dtype == torch.bool and mask.shape[-2:] == size
    assert mask.shape[:-2] in [(), (1, 1), (batch, 1), (batch, head_num)]
    return logits.masked_fill(mask, torch.finfo(torch.float32).min)


def _for_each_head(x, heads):
    return x.float().repeat_interleave(heads // x.size(1), 1)


def _dropout_scales(like, keep_prob, seed):
    if keep_prob == 1 or like.is_meta:
        return 1
    return (torch.rand(like.shape, generator=torch.Generator().manual_seed(seed)) < keep_prob) / keep_prob


def _attention(*args):
    given = _named(args)
    q, k, v, heads, layout = args[:5]
    logits = _logits(q, k, heads, layout, given["atten_mask"], given["scale"], given["sparse_mode"])
    seed = 0 if given["keep_prob"] == 1 or q.is_meta else int(torch.randint(1 << 62, ()))
    peak = logits.amax(-1, keepdim=True)
    statistics = [x.repeat(1, 1, 1, 8) for x in (peak, (logits - peak).exp().sum(-1, keepdim=True))]
    out = logits.softmax(-1) * _dropout_scales(logits, given["keep_prob"], seed) @ _for_each_head(v, heads)
    return out.to(q.dtype), *statistics, q.new_empty(0), seed, 0, logits.numel()


def _attention_grad(
    q, k, v, dy, heads, layout, *, softmax_max, softmax_sum, attention_in,
    atten_mask=None, scale_value=1.0, keep_prob=1.0, seed=0, sparse_mode=0,
):  # fmt: skip
    assert softmax_max.shape == softmax_sum.shape == (*q.shape[:3], 8) and softmax_max.dtype == torch.float32
    logits = _logits(q, k, heads, layout, atten_mask, scale_value, sparse_mode)
    weights = (logits - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
    scales, dy = _dropout_scales(logits, keep_prob, seed), dy.float()
    grad = dy @ _for_each_head(v, heads).mT * scales - (dy * attention_in).sum(-1, keepdim=True)
    grad = weights * grad * scale_value
    shared = [
        x.unflatten(1, (k.size(1), -1)).sum(2) for x in (grad.mT @ q.float(), (weights * scales).mT @ dy)
    ]
    return *(x.to(q.dtype) for x in (grad @ _for_each_head(k, heads), *shared)), q.new_empty(0)


def _named(args):
    schema = torch.ops.npu.npu_fusion_attention.default._schema.arguments
    return {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(schema)}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *args):
        with torch._C._AutoDispatchBelowAutograd():
            results = torch.ops.npu.npu_fusion_attention(*args)
        given = _named(args)
        ctx.save_for_backward(*args[:3], given["atten_mask"], *results[:3])
        ctx.mark_non_differentiable(*results[1:4])
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.count = args[3:5], len(args)
        ctx.options = {name: given[name] for name in ("keep_prob", "sparse_mode")}
        ctx.options |= {"scale_value": given["scale"], "seed": results[4]}
        return results

    @staticmethod
    def backward(ctx, grad, *_):
        q, k, v, mask, out, peak, total = ctx.saved_tensors
        saved = {"atten_mask": mask, "softmax_max": peak, "softmax_sum": total, "attention_in": out}
        with torch._C.DisableTorchFunction():
            grads = torch.ops.npu.npu_fusion_attention_grad(
                q, k, v, grad, *ctx.layout, **saved, **ctx.options
            )
        return *grads[:3], *[None] * (ctx.count - 3)


def _attention_with_autograd(*args):
    with torch._C.DisableTorchFunction():
        return _Attention.apply(*args)


def _scaled_dot_product_attention(
    q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Fused for four dims and a boolean mask or none."""
    with torch._C.DisableTorchFunction():
        fits = q.ndim == 4 and q.dtype in _ATTENTION_DTYPES and 0 < q.size(3) <= _MAX_FEATURES
        fits = fits and q.numel() and k.numel() and q.size(0) == k.size(0)
        if not fits or (mask is not None and mask.dtype != torch.bool):
            if mask is not None and mask.dtype == torch.bool:
                mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
        options = {"scale": q.size(3) ** -0.5 if scale is None else scale, "keep_prob": 1 - dropout_p}
        if is_causal:
            square = torch.ones(_CAUSAL_SIZE, _CAUSAL_SIZE, dtype=torch.bool, device=q.device)
            options |= {"atten_mask": square.triu_(1), "sparse_mode": _CAUSAL_MODE}
        elif mask is not None:
            options["atten_mask"] = (~mask).expand(*q.shape[:3], k.size(2))
        return torch.ops.npu.npu_fusion_attention(q, k, v, q.size(1), "BNSD", **options)[0]
