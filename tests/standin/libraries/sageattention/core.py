"""SageAttention 2: plain functions over an extension, some of them decorated. They have no gradient."""

import torch
from standin.kernels import launch


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    return sageattn_qk_int8_pv_fp16_triton(
        q, k, v, tensor_layout, is_causal, None, sm_scale, True, return_lse
    )


@torch.no_grad()
def sageattn_qk_int8_pv_fp16_triton(
    q,
    k,
    v,
    tensor_layout="HND",
    is_causal=False,
    attn_mask=None,
    sm_scale=None,
    smooth_k=True,
    return_lse=False,
    **kwargs,
):
    def turned(x):
        return x.transpose(1, 2) if tensor_layout == "HND" else x

    out, lse = launch(*map(turned, (q, k, v)), scale=sm_scale, causal=is_causal, bias=attn_mask)
    out = turned(out).contiguous()
    return (out, lse) if return_lse else out


@torch.no_grad()
def sageattn_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    is_causal=False,
    sm_scale=None,
    smooth_k=True,
    **kwargs,
):
    return launch(q, k, v, (cu_seqlens_q.tolist(), cu_seqlens_k.tolist()), scale=sm_scale, causal=is_causal)[
        0
    ]
