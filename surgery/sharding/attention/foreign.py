"""Attention kernels other than torch's own."""

import inspect
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from torch import Tensor

from surgery._torch import named_arguments, overload_of
from surgery._torch.compiler import uncompiled
from surgery._tree import operands
from surgery.sharding.attention.calls import HEADS, KEY_HEADS, KEYS, QUERIES, AttentionCall, attend
from surgery.sharding.fallback import context_of
from surgery.sharding.plan import SUBSTITUTES
from surgery.sharding.subclass import DistributedTensor


def register_attention(
    kernel: Callable[..., Any],
    *,
    sequence_dim: int,
    heads_dim: int,
    on_heads: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Let an attention kernel run on sharded tokens: each rank calls it on all tokens of some heads.

    Use the function that this returns wherever the model uses ``kernel``. For an operator under
    ``torch.ops``, registering is enough.

    Args:
        kernel: Takes query, key and value first, by position or by name. Returns a tensor laid out like
            the query, or a tuple that starts with one; on sharded tokens the rest of the tuple is None.
        sequence_dim: The dim of the tokens in these tensors.
        heads_dim: The dim of the heads.
        on_heads: Needed if another argument depends on the heads. It is called in place of the kernel
            as ``on_heads(heads, query, key, value, ...)``, where the slice ``heads`` says which they are.
    """
    if sequence_dim == heads_dim:
        raise ValueError(f"sequence_dim and heads_dim are both {heads_dim}")

    name = getattr(kernel, "__name__", type(kernel).__name__)

    def dims(x: Tensor, heads: str, tokens: str) -> str:
        letters = ["."] * len(x.shape)
        letters[heads_dim], letters[sequence_dim] = heads, tokens
        return "".join(letters)

    def on_shards(*args: Any, **kwargs: Any) -> Any:
        context, names = (
            context_of(args, kwargs),
            _first_parameters(kernel)[len(args) :] if len(args) < 3 else [],
        )
        args = (*args, *(kwargs.pop(name, None) for name in names))
        if len(args) < 3 or not all(isinstance(tensor, Tensor) for tensor in args[:3]):
            raise context.error(f"{name} needs query, key and value as its first arguments")
        query, key, value = args[:3]

        def call(heads: range, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Any:
            values = list(rest.values())
            given, named = values[: len(args) - 3], dict(zip(kwargs, values[len(args) - 3 :]))
            if on_heads is None:
                return kernel(query, key, value, *given, **named)
            return on_heads(slice(heads.start, heads.stop), query, key, value, *given, **named)

        rest = {f"argument {index}": x for index, x in enumerate([*args[3:], *kwargs.values()], 3)}
        arguments = dict(heads=range(query.shape[heads_dim]), query=query, key=key, value=value, **rest)
        of_query = dims(query, HEADS, QUERIES)
        tensors = {
            "query": of_query,
            "key": dims(key, KEY_HEADS, KEYS),
            "value": dims(value, KEY_HEADS, KEYS),
        }
        options = {"heads": HEADS} | dict.fromkeys(rest, "")
        return attend(AttentionCall(name, call, arguments, tensors, [of_query], options))

    return substitute(kernel, on_shards)


def substitute(kernel: Callable[..., Any], on_shards: Callable[..., Any]) -> Callable[..., Any]:
    """``kernel``, except that ``on_shards`` takes the calls that have a distributed argument.

    If it is an operator, torch hands such calls of the operator itself to ``on_shards`` too.
    """

    @uncompiled
    def call_on_shards(*args: Any, **kwargs: Any) -> Any:
        return on_shards(*args, **kwargs)

    @wraps(kernel, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        for tensor in operands(args, kwargs):
            if isinstance(tensor, DistributedTensor):
                return call_on_shards(*args, **kwargs)
        return kernel(*args, **kwargs)

    SUBSTITUTES[kernel] = call
    if (overload := overload_of(kernel)) is not None:
        SUBSTITUTES[overload] = call
        if overload.overloadpacket.overloads() == ["default"]:
            SUBSTITUTES[overload.overloadpacket] = call
    return call


@lru_cache(maxsize=64)
def _first_parameters(kernel: Callable[..., Any]) -> list[str]:
    """The names of query, key and value. There are none if the kernel has no signature."""
    if (overload := overload_of(kernel)) is not None:
        return list(named_arguments(overload, (), {}))[:3]
    try:
        return list(inspect.signature(kernel).parameters)[:3]
    except ValueError:
        return []
