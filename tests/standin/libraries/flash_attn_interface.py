"""flash-attn 3: functions over an ``autograd.Function`` over an extension."""

from functools import partial

from standin.kernels import Fused, launch


def _run(tensors, lengths, softmax_scale, causal, window_size, k_descale, return_attn_probs, **_):
    options = {"scale": softmax_scale, "causal": causal, "window": window_size, "descale": k_descale}
    out, lse = Fused.apply(partial(launch, lengths=lengths, **options), *tensors)
    return (out, lse) if return_attn_probs else out


def flash_attn_func(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    return _run([q, k, v], None, **locals())


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    return _run([q, k, v], (cu_seqlens_q.tolist(), cu_seqlens_k.tolist()), **locals())


def flash_attn_qkvpacked_func(
    qkv,
    softmax_scale=None,
    causal=False,
    k_descale=None,
    window_size=(-1, -1),
    num_heads_q=None,
    return_attn_probs=False,
):
    if qkv.ndim == 5:
        return _run(qkv.unbind(2), None, **locals())
    key_heads = (qkv.size(2) - num_heads_q) // 2
    return _run(qkv.split([num_heads_q, key_heads, key_heads], 2), None, **locals())


def flash_attn_with_kvcache(q, k_cache, v_cache):
    return launch(q, k_cache, v_cache)[0]
