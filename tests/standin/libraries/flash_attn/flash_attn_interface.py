"""flash-attn 2: functions over an ``autograd.Function`` over an operator."""

import torch
from standin.kernels import Fused, launch, read_memory
from torch import Tensor


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    p: float,
    scale: float | None,
    causal: bool,
    window: list[int],
    slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    lengths = None if cu_q is None else (cu_q.tolist(), cu_k.tolist())
    return launch(q, k, v, lengths, scale=scale, causal=causal, window=window, slopes=slopes, p=p)


_forward = torch.library.custom_op("flash_attn::_flash_attn_forward", _launch, mutates_args=())


def _run(
    tensors, cu_q, cu_k, dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs, **_
):
    def function(*tensors):
        kernel = _launch if torch.is_grad_enabled() else _forward
        return kernel(
            *_unpacked(*tensors),
            cu_q,
            cu_k,
            dropout_p,
            softmax_scale,
            causal,
            list(window_size),
            alibi_slopes,
        )

    out, lse = Fused.apply(function, *tensors)
    return (out, lse, torch.empty(0)) if return_attn_probs else out


def _unpacked(*tensors):
    return tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _run([q, k, v], None, None, **locals())


def flash_attn_kvpacked_func(
    q,
    kv,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _run([q, kv], None, None, **locals())


def flash_attn_qkvpacked_func(
    qkv,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _run([qkv], None, None, **locals())


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    return _run([q, k, v], cu_seqlens_q, cu_seqlens_k, **locals())


def flash_attn_varlen_kvpacked_func(
    q,
    kv,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _run([q, kv], cu_seqlens_q, cu_seqlens_k, **locals())


def flash_attn_varlen_qkvpacked_func(
    qkv,
    cu_seqlens,
    max_seqlen,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _run([qkv], cu_seqlens, cu_seqlens, **locals())


def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, causal=False):
    """Its writes bypass the version counters."""
    read_memory(k_cache, v_cache, k, v)
    end = cache_seqlens + k.size(1)
    k_cache.data[:, cache_seqlens:end], v_cache.data[:, cache_seqlens:end] = k, v
    return launch(q, k_cache[:, :end], v_cache[:, :end], causal=causal)[0]
