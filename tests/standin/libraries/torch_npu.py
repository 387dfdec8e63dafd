"""torch_npu: a packet of operators. Its namespace differs, since the stand-in device takes ``npu``."""

import torch
from standin.kernels import Fused, launch

_SCHEMA = """npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,
int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,
int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
bool sync=False, str softmax_layout="", Tensor? sink=None)
-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""


def _run(
    query, key, value, head_num, input_layout, pse, atten_mask, scale, keep_prob, sparse_mode, sink, **rest
):
    is_turned = input_layout in ("SBH", "BNSD")
    order = (0, 1) if input_layout == "SBH" else (1, 2)
    lengths = [[0, *rest[f"actual_seq_{side}len"]] for side in ("q", "kv")] if input_layout == "TND" else None
    learned = {name: x for name, x in (("bias", pse), ("sinks", sink)) if x is not None}

    def function(q, k, v, *others):
        options = dict(zip(learned, others))
        if input_layout.endswith("H"):
            q, k, v = (x.unflatten(2, (-1, q.size(2) // head_num)) for x in (q, k, v))
        q, k, v = (x.transpose(*order) if is_turned else x for x in (q, k, v))
        assert q.size(-2) == head_num
        if atten_mask is not None and not sparse_mode:
            options["bias"] = options.get("bias", 0) + torch.where(atten_mask, -1e30, 0.0)
        out, lse = launch(q, k, v, lengths, scale=scale, causal=sparse_mode == 3, p=1 - keep_prob, **options)
        out = (out.transpose(*order) if is_turned else out).contiguous()
        return out.flatten(2).clone() if input_layout.endswith("H") else out, lse

    out, lse = Fused.apply(function, query, key, value, *learned.values())
    largest = lse.detach()[..., None].repeat_interleave(8, -1)
    return out, largest, torch.ones_like(largest), torch.empty(0), 0, 0, 0


def _with_autograd(*args):
    schema = npu_fusion_attention.default._schema.arguments
    return _run(
        **{each.name: each.default_value for each in schema} | {each.name: x for each, x in zip(schema, args)}
    )


if not hasattr(torch.ops.ascend, "npu_fusion_attention"):
    torch.ops.ascend.library = library = torch.library.Library("ascend", "FRAGMENT")
    library.define(_SCHEMA.replace("\n", " "))
    library.impl("npu_fusion_attention", _with_autograd, "Autograd")
npu_fusion_attention = torch.ops.ascend.npu_fusion_attention
