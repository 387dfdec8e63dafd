"""The functions of diffusers and transformers that unpad a batch for a flash kernel, and pad its result.

Which tokens those steps move depends on the mask's values, so on sharded tokens they would gather. Taken
for a kernel as a whole, such a function gets all tokens of some heads or samples, and moves nothing.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from surgery.integrations.attention_kernels import Kernel, flash, is_unset
from surgery.integrations.interception import intercept
from surgery.sharding.attention.calls import AttentionCall, attend, call_gathered

_DIMS = "bshd", "btgd", "btgd"
_OF_DIFFUSERS = dict(zip(["query", "key", "value"], _DIMS))
_OF_TRANSFORMERS = dict(zip(["query_states", "key_states", "value_states"], _DIMS))
_PACKING = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def adopt_diffusers(module: ModuleType) -> None:
    """A kernel from the Hub is in no module that can be named, so its backend is taken too."""
    backends = getattr(vars(module).get("_AttentionBackendRegistry"), "_backends", {})
    for backend, function in backends.items():
        if "varlen" in backend or "hub" in backend:
            intercept(module, function.__name__, _diffusers, [*_OF_DIFFUSERS, "attn_mask"])
    # This operator hides the call of flash-attn 3, and has its log-sum-exp transposed.
    intercept(module, "_wrapped_flash_attn_3", partial(flash, dict(zip("qkv", _DIMS)), lse="bsh"), "qkv")


def _diffusers(name: str, kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """What it declines goes on to the kernel's own convention."""
    mask = arguments["attn_mask"]
    is_special = any(map(arguments.get, ["return_lse", "return_attn_probs", "_parallel_config"]))
    if is_special or (mask is not None and "varlen" not in name):
        return kernel(**arguments)
    if arguments.get("dropout_p"):
        return call_gathered(f"{name} with dropout", kernel, arguments)
    # A mask is reduced to the keys that each sample has, so it stays whole along the heads and the queries.
    options = {"attn_mask": "b".ljust(mask.ndim, ".") if mask is not None and mask.ndim > 1 else ""}
    is_global = all(is_unset(key, arguments.get(key)) for key in ("is_causal", "window_size"))
    splits = "bs" if is_global else "b"
    if "sage" in name:  # it rounds blocks of queries together, and centres the keys of a whole packed batch
        splits = "" if "varlen" in name else "b"
    return attend(AttentionCall(name, kernel, arguments, _OF_DIFFUSERS, ["bshd"], options, splits))


def adopt_transformers(module: ModuleType) -> None:
    convention = partial(_transformers, vars(module).get("_is_packed_sequence"))
    intercept(
        module, "_flash_attention_forward", convention, [*_OF_TRANSFORMERS, "attention_mask", "dropout"]
    )


def _transformers(
    is_packed: Callable[..., Any] | None, name: str, kernel: Kernel, arguments: dict[str, Any]
) -> Any:
    if any(arguments.get(key) is not None for key in ("block_table", "k_cache", "v_cache")):  # a paged cache
        return kernel(**arguments)
    if arguments["dropout"]:
        return call_gathered(f"{name} with dropout", kernel, arguments)
    batch, positions = arguments["query_states"].shape[0], arguments.get("position_ids")
    if batch > 1 and is_packed is not None and not is_packed(positions, batch):
        arguments["position_ids"] = None  # a rank that is left with one sample would take them for packing
    splits = "b" if all(arguments.get(key) is None for key in _PACKING) else ""
    options = {"attention_mask": "b.", "s_aux": "h"} | dict.fromkeys(_PACKING, "")
    # A model passes on whatever it was called with, and the function ignores most of that.
    own = {key: arguments.pop(key) for key in [*_OF_TRANSFORMERS, *options] if key in arguments}
    call = partial(kernel, **arguments)
    return attend(AttentionCall(name, call, own, _OF_TRANSFORMERS, ["bshd"], options, splits))
