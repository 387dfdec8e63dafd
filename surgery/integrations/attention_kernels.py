"""The calling conventions of flash-attn, SageAttention, xformers and torch_npu.

A kernel's own dropout depends on the shape that it is given, so only a gather draws one device's numbers.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._tree import operands
from surgery.integrations.interception import intercept
from surgery.sharding.attention.calls import AttentionCall, attend, call_gathered

Kernel = Callable[..., Any]

_FLASH = {
    "flash_attn_func": {"q": "bshd", "k": "btgd", "v": "btgd"},
    "flash_attn_kvpacked_func": {"q": "bshd", "kv": "bt2gd"},
    "flash_attn_qkvpacked_func": {"qkv": "bs3hd"},
    "flash_attn_varlen_func": {"q": "shd", "k": "tgd", "v": "tgd"},
    "flash_attn_varlen_kvpacked_func": {"q": "shd", "kv": "t2gd"},
    "flash_attn_varlen_qkvpacked_func": {"qkv": "s3hd"},
}
_LENGTHS = {name + side: "" for name in ("cu_seqlens", "max_seqlen", "seqused") for side in ("", "_q", "_k")}
_PER_HEAD = {"q_descale": "bg", "k_descale": "bg", "v_descale": "bg", "s_aux": "h", "learnable_sink": "h"}
_FLASH_OPTIONS = _LENGTHS | _PER_HEAD | {"alibi_slopes": "bh", "qv": "bshd"}
#: The arguments of flash-attn that are known not to tie a query to its position, whatever they are.
_FLASH_PER_QUERY = {"q", "k", "v", "kv", "qv", "softmax_scale", "softcap", "return_attn_probs", *_PER_HEAD}
_FLASH_PER_QUERY |= {"deterministic", "num_splits", "pack_gqa", "sm_margin"}
_NPU_LAYOUTS = {"BSND": "bshd", "BNSD": "bhsd", "TND": "shd", "BSH": "bshd", "SBH": "sbhd"}
# xformers wants the rows of a bias to start at multiples of this.
_BIAS_ALIGNMENT = 8


def adopt_flash(module: ModuleType) -> None:
    for name, dims in _FLASH.items():
        intercept(module, name, partial(flash, dims), dims)
    intercept(module, "flash_attn_with_kvcache", partial(call_gathered, written=("k_cache", "v_cache")))


def flash(
    dims: dict[str, str], name: str, kernel: Kernel, arguments: dict[str, Any], lse: str = "bhs"
) -> Any:
    if arguments.get("dropout_p"):
        return call_gathered(f"{name} with dropout", kernel, arguments)
    if arguments.get("num_heads_q") is not None and arguments["qkv"].ndim == 4:
        return _flash_packed_along_heads(name, kernel, arguments)
    is_varlen = "b" not in next(iter(dims.values()))
    is_global = all(key in _FLASH_PER_QUERY or is_unset(key, value) for key, value in arguments.items())
    splits, out = ("", "shd") if is_varlen else ("bs" if is_global else "b", "bshd")
    return attend(AttentionCall(name, kernel, arguments, dims, [out, lse], _FLASH_OPTIONS, splits))


def is_unset(name: str, value: Any) -> bool:
    """Whether an option of a flash kernel is off."""
    if name == "window_size" and isinstance(value, (tuple, list)):
        return all(side in (None, -1) for side in value)
    return not isinstance(value, Tensor) and not value


def _flash_packed_along_heads(name: str, kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """Version 3 takes grouped heads as one tensor, with those of the keys and values after the query's."""
    options = dict(arguments)
    qkv, heads = options.pop("qkv"), options.pop("num_heads_q")
    key_heads = (qkv.size(2) - heads) // 2

    def packing(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return kernel(qkv=torch.cat([q, k, v], 2), num_heads_q=q.size(2), **options)

    parts = dict(zip("qkv", qkv.split([heads, key_heads, key_heads], 2)))
    return flash(_FLASH["flash_attn_func"], name, packing, parts | options)


def adopt_sage(module: ModuleType) -> None:
    is_first_version = "sageattn_qk_int8_pv_fp16_triton" not in vars(module)
    for name in [name for name in vars(module) if name.startswith("sageattn")]:
        needs = ["q", "k", "v", "cu_seqlens_q" if "varlen" in name else "tensor_layout"]
        intercept(module, name, partial(_sage, is_first_version), needs)


def _sage(centres_in_place: bool, name: str, kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """It quantises blocks of queries together, so some of them alone would be rounded in another way."""
    if "cu_seqlens_q" in arguments:
        dims, splits = "shd", ""
    else:
        dims, splits = "bshd" if arguments["tensor_layout"] == "NHD" else "bhsd", "b"
    if centres_in_place and arguments.get("smooth_k"):  # it would change only the copy that it is given
        arguments["k"] -= arguments["k"].mean(dims.index("s"), keepdim=True)
        arguments["smooth_k"] = False
    tensors = {"q": dims, "k": _of_keys(dims), "v": _of_keys(dims)}
    options = _LENGTHS | {"attn_mask": "bhs."}
    return attend(AttentionCall(name, kernel, arguments, tensors, [dims, "bhs"], options, splits))


def adopt_xformers(module: ModuleType) -> None:
    needs = ("query", "key", "value", "attn_bias", "p")
    for suffix in "", "_forward":
        intercept(module, f"memory_efficient_attention{suffix}", _xformers, needs)
    for suffix in "_forward_requires_grad", "_partial":  # their log-sum-exp has each backend's own padding
        intercept(module, f"memory_efficient_attention{suffix}", partial(_xformers, gathers=True), needs)


def _xformers(name: str, kernel: Kernel, arguments: dict[str, Any], gathers: bool = False) -> Any:
    """A bias is a tensor, or one of the library's own masks. Only one class of those holds a tensor."""
    bias = arguments.pop("attn_bias")
    is_mask = type(bias).__module__.endswith("attn_bias")
    holds_tensor = is_mask and type(bias).__name__ == "LowerTriangularMaskWithTensorBias"
    if holds_tensor:
        arguments["attn_bias"] = bias._bias if hasattr(bias, "_bias") else bias._subtensor
    elif not is_mask:
        arguments["attn_bias"] = bias
    is_tensor = holds_tensor or not is_mask  # some of the masks are tensor subclasses

    def call(attn_bias: Any = bias, **rest: Any) -> Any:
        if (
            isinstance(attn_bias, Tensor)
            and is_tensor
            and any(step % _BIAS_ALIGNMENT for step in attn_bias.stride()[:-1])
        ):
            keys = attn_bias.size(-1)
            attn_bias = F.pad(attn_bias, (0, -keys % _BIAS_ALIGNMENT))[..., :keys]
        return kernel(attn_bias=type(bias)(attn_bias) if holds_tensor else attn_bias, **rest)

    if gathers or arguments["p"]:
        return call_gathered(name if gathers else f"{name} with dropout", call, arguments)
    splits = "bs" if not is_mask else "b" if arguments["query"].shape[0] > 1 else ""
    if arguments["query"].ndim == 5:
        return _xformers_in_groups(name, call, arguments, splits)
    return _xformers_by_heads(name, call, arguments, splits)


def _xformers_by_heads(name: str, kernel: Kernel, arguments: dict[str, Any], splits: str) -> Any:
    """With three dims, the first holds the heads of all samples."""
    dims, splits = ("hsd", splits.strip("b")) if arguments["query"].ndim == 3 else ("bshd", splits)
    tensors = {"query": dims, "key": _of_keys(dims), "value": _of_keys(dims)}
    is_tensor = arguments.get("attn_bias") is None or isinstance(arguments["attn_bias"], Tensor)
    options = {"op": ""} | ({"attn_bias": "bhs."} if is_tensor else {})
    return attend(AttentionCall(name, kernel, arguments, tensors, [dims], options, splits))


def _xformers_in_groups(name: str, kernel: Kernel, arguments: dict[str, Any], splits: str) -> Any:
    """Five dims are batch, tokens, groups, heads and features. Keys that a group shares are expanded."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    if not query.shape[2:4] == key.shape[2:4] == value.shape[2:4]:
        return call_gathered(f"{name} with these heads", kernel, arguments)
    is_shared = key.stride(3) == value.stride(3) == 0
    key, value = (x.select(3, 0) if is_shared else x.flatten(2, 3) for x in (key, value))
    flat = arguments | {"query": query.flatten(2, 3), "key": key, "value": value}
    if isinstance(bias := arguments.get("attn_bias"), Tensor):
        flat["attn_bias"] = bias.flatten(1, 2)

    def grouping(query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
        groups = key.size(2), query.size(2) // key.size(2)
        key, value = (x.unsqueeze(3).expand(-1, -1, *groups, -1) for x in (key, value))
        if isinstance(bias, Tensor):
            rest["attn_bias"] = rest["attn_bias"].unflatten(1, groups)
        out: Tensor = kernel(query=query.unflatten(2, groups), key=key, value=value, **rest)
        return out.flatten(2, 3)

    return _xformers_by_heads(name, grouping, flat, splits).unflatten(2, query.shape[2:4])


def adopt_npu(module: ModuleType) -> None:
    for name in "npu_fusion_attention", "npu_fusion_attention_v3":
        intercept(module, name, _npu, ("query", "key", "value", "head_num", "input_layout", "keep_prob"))


def _npu(name: str, kernel: Kernel, arguments: dict[str, Any]) -> Any:
    layout, heads, query = arguments["input_layout"].upper(), arguments["head_num"], arguments["query"]
    if arguments["keep_prob"] != 1:
        return call_gathered(f"{name} with dropout", kernel, arguments)
    if (dims := _NPU_LAYOUTS.get(layout)) is None or not _npu_shapes_fit(layout, arguments):
        return call_gathered(f"{name} with these shapes", kernel, arguments)
    tensors = {"query": dims, "key": _of_keys(dims), "value": _of_keys(dims)}
    if is_flat := layout.endswith("H"):
        key_heads = arguments["key"].size(2) // (query.size(2) // heads)
        for key, count in zip(tensors, (heads, key_heads, key_heads)):
            arguments[key] = arguments[key].unflatten(2, (count, -1))

    def call(**own: Any) -> Any:
        own["head_num"] = count = own["query"].size(dims.index("h"))
        if not is_flat:
            return kernel(**own)
        out, *rest = kernel(**own | {key: own[key].flatten(2) for key in tensors})
        return out.unflatten(2, (count, -1)), *rest

    if layout == "TND":  # by default its statistics have the shape of this layout, but another order
        splits, statistics = "", ["sh."] * 2 * (arguments.get("softmax_layout") == "TND")
    else:
        is_set = {key for key, value in arguments.items() if isinstance(value, (Tensor, list, tuple))}
        by_sample = is_set & {"prefix", "actual_seq_qlen", "actual_seq_kvlen"}
        splits = "" if by_sample else "b" if is_set & {"atten_mask", "pse"} else "bs"
        statistics = ["bhs."] * 2
    options = dict.fromkeys(["actual_seq_qlen", "actual_seq_kvlen"], "")
    options |= {"atten_mask": "bh..", "pse": "bh..", "sink": "h"}
    out, *rest = attend(AttentionCall(name, call, arguments, tensors, [dims, *statistics], options, splits))
    return out.flatten(2) if is_flat else out, *rest


def _npu_shapes_fit(layout: str, arguments: dict[str, Any]) -> bool:
    query, key, value, heads = (arguments[name] for name in ("query", "key", "value", "head_num"))
    if any(x.ndim != 4 for x in operands((arguments.get("pse"),), {})):
        return False
    if any(x.ndim != len(layout) for x in (query, key, value)) or heads < 1:
        return False
    if not layout.endswith("H"):
        return bool(query.size(layout.index("N")) == heads)
    features, rest = divmod(query.size(2), heads)
    return not rest and not key.size(2) % features and not value.size(2) % (key.size(2) // features)


def _of_keys(dims: str) -> str:
    return dims.replace("s", "t").replace("h", "g")
