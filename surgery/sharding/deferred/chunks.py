"""Running a stretch in chunks of this rank's tokens, and again in the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from surgery._meta import dense_meta
from surgery.comm.collectives import widened
from surgery.comm.group import Role
from surgery.local.idle import nonempty
from surgery.sharding.deferred.steps import Program, replaying
from surgery.sharding.entry import at_level
from surgery.sharding.fully_sharded import call_with_gathered_weights
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor, local_shard, replicated, settled, unshard, wrap
from surgery.sharding.weights import shard_like


def in_chunks(program: Program, tokens: int, like: Tensor, *inputs: Tensor) -> Tensor:
    """``program(*inputs)``, whose rows have the width and the dtype of ``like``."""
    return cast(
        Tensor, call_with_gathered_weights(_on_shards, (program, tokens, like, *inputs), {}, is_new=True)
    )


def _on_shards(program: Program, tokens: int, like: Tensor, *inputs: Tensor) -> Tensor:
    """Takes the layouts of the tokens off, so that the ranks that share them out meet once for all chunks."""
    pairs = list(zip(map(settled, inputs), program.has_rows))
    sharded = [x for x, has_rows in pairs if has_rows and isinstance(x, ShardedTensor)]
    if not sharded:
        return _on_rows(program, tokens, like, pairs)
    leader = max(sharded, key=lambda x: x.group.level)
    layout, context = leader.spec.layout, leader.context
    if layout.dim == leader.ndim - 1 or layout.group.role is Role.FEATURES:
        return _on_shards(program, tokens, like, *(unshard(x) if x is leader else x for x, _ in pairs))
    share = partial(replicated, group=layout.group, context=context)
    shards = (
        local_shard(x, layout) if has_rows else at_level(share, x, layout.group) for x, has_rows in pairs
    )
    whole = dense_meta((*leader.shape[:-1], like.size(-1)), like.dtype)
    return wrap(_on_shards(program, tokens, like, *shards), layout, whole, context, leader.spec.inner)


def _on_rows(program: Program, tokens: int, like: Tensor, pairs: list[tuple[Tensor, bool]]) -> Tensor:
    """A rank with no tokens runs one of zeros, so that its graph is that of the others."""
    shape = next(x.shape[:-1] for x, has_rows in pairs if has_rows)
    inputs = [nonempty(x.flatten(0, -2), 0) if has_rows else x for x, has_rows in pairs]
    first = inputs[program.has_rows.index(True)]
    blank = partial(torch.empty, (len(first), like.size(-1)), dtype=like.dtype, device=first.device)
    result: Tensor = _Chunks.apply(program, tokens, blank, *inputs)
    # A checkpoint stops recomputing once the inputs have been saved, so the values come only now.
    with torch.no_grad():
        for start in range(0, len(first), tokens):
            chunk = program(*_chunk(program, inputs, start, tokens))
            result.detach()[start : start + tokens].copy_(full_tensor(chunk))
    return (result if shape.numel() else result[:0]).view(*shape, like.size(-1))


def _chunk(program: Program, inputs: Sequence[Tensor], start: int, tokens: int) -> list[Tensor]:
    return [x[start : start + tokens] if has_rows else x for x, has_rows in zip(inputs, program.has_rows)]


class _Chunks(torch.autograd.Function):
    """Unlike a checkpoint around each chunk, it sums half-precision gradients in float32."""

    @staticmethod
    def forward(ctx: Any, program: Program, tokens: int, blank: Any, *inputs: Tensor) -> Any:
        ctx.program, ctx.tokens = program, tokens
        ctx.save_for_backward(*inputs)
        return blank()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        program, tokens, inputs = ctx.program, ctx.tokens, ctx.saved_tensors
        program.check_weights()
        needed, grad = ctx.needs_input_grad[3:], full_tensor(grad)
        if torch.is_grad_enabled() or len(grad) <= tokens:
            return None, None, None, *gradients(program, inputs, needed, grad)
        totals: list[Any] = [None] * len(inputs)
        with replaying():
            for start in range(0, len(grad), tokens):
                chunk, rows = _chunk(program, inputs, start, tokens), slice(start, start + tokens)
                _add(totals, gradients(program, chunk, needed, grad[rows]), program, inputs, rows)
            return None, None, None, *(x if x is None else x.to(y.dtype) for x, y in zip(totals, inputs))


def _add(
    totals: list[Any], terms: list[Any], program: Program, inputs: Sequence[Tensor], rows: slice
) -> None:
    for index, term in enumerate(terms):
        if term is None:
            continue
        if program.has_rows[index]:
            totals[index] = term.new_empty(inputs[index].shape) if totals[index] is None else totals[index]
            totals[index][rows] = term
        elif totals[index] is None:
            totals[index] = widened(term if term.ndim > 1 else term.clone())  # two vectors may share one
        else:
            totals[index].add_(term)


def gradients(
    program: Program, inputs: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """For a backward pass: run ``program`` again, and differentiate it."""
    is_higher = torch.is_grad_enabled()
    with replaying(), torch.enable_grad():
        if not is_higher:
            inputs = [x.detach().requires_grad_(is_needed) for x, is_needed in zip(inputs, needed)]
        # Aliases keep the inputs' hooks out of this, and let the terms of several uses be summed as one.
        aliases = [x.view_as(x) for x in inputs]
        wanted = [x for x, is_needed in zip(aliases, needed) if is_needed]
        result, grad = full_tensor(program(*aliases)), full_tensor(grad)
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_higher, allow_unused=True))
    terms = (next(found) if is_needed else None for is_needed in needed)
    with replaying():
        return [x if x is None else shard_like(x, y) for x, y in zip(terms, inputs)]
