"""Attention that is computed block by block, and merged by the blocks' log-sum-exp."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_strides, stride_order
from surgery.comm.collectives import widened
from surgery.comm.intervals import Interval
from surgery.local.attention import FEATURE_ALIGNMENT, AttentionKernel, fused_kernel
from surgery.local.formula import Formula
from surgery.local.mask_blocks import MaskBlocks

Mask = Tensor | MaskBlocks | None


class Pair(NamedTuple):
    """One call of the kernel: some of this rank's queries, with some of one step's keys."""

    rows: Interval
    columns: Interval
    #: Where the keys are in the whole sequence.
    keys: Interval
    causal: bool


class Steps(Protocol):
    """Where the keys and values come from."""

    @property
    def kernel(self) -> AttentionKernel: ...

    @property
    def scale(self) -> float: ...

    def key_heads(self, device: torch.device) -> Tensor | None:
        """For each head, which key head it uses. None if they pair off."""

    def steps(self, blocks: Sequence[Tensor]) -> Iterator[tuple[list[Pair], Sequence[Tensor]]]:
        """Each step's pairs, and its keys and values."""

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> Callable[[], Sequence[Tensor]]:
        """Hand on the gradients of a step's keys and values. The result gives those of the next step's."""


@dataclass(frozen=True)
class _OneStep:
    kernel: AttentionKernel
    scale: float
    rows: int
    heads: int
    group_size: int

    def key_heads(self, device: torch.device) -> Tensor | None:
        return None if self.group_size == 1 else torch.arange(self.heads, device=device) // self.group_size

    def steps(self, blocks: Sequence[Tensor]) -> Iterator[tuple[list[Pair], Sequence[Tensor]]]:
        keys = 0, blocks[0].size(2)
        yield [Pair((0, self.rows), keys, keys, False)], blocks

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> Callable[[], Sequence[Tensor]]:
        return lambda: tensors


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Formula, scale: float | None, grouped: bool
) -> Tensor | None:
    """SDPA that evaluates ``mask`` block by block. None if the fused kernels can't serve."""
    if not _fit(query, key, value, mask, grouped) or (kernel := fused_kernel(query, mask)) is None:
        return None
    width, blocks = aligned_width(query.size(-1), value.size(-1)), MaskBlocks.of(mask)
    q, k, v = (prepared(x, width) for x in (query, key, value))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    steps = _OneStep(kernel, scale, q.size(2), q.size(1), q.size(1) // k.size(1))
    out: Tensor = BlockwiseAttention.apply(steps, blocks, blocks.levelled(q), k, v)
    out = out[(0,) * (4 - query.ndim)][..., : value.size(-1)]
    if width == value.size(-1) == query.size(-1):
        return out
    return out.new_empty_strided(out.shape, dense_strides(out.shape, stride_order(query))).copy_(out)


def aligned_width(*features: int) -> int:
    return max(features) + -max(features) % FEATURE_ALIGNMENT


def prepared(tensor: Tensor, width: int) -> Tensor:
    """With four dims. Zero features change no score. The kernels misread a strided last dim."""
    tensor, missing = tensor[(None,) * (4 - tensor.ndim)], width - tensor.size(-1)
    tensor = F.pad(tensor, (0, missing)) if missing else tensor
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Formula, grouped: bool) -> bool:
    """Whether the call is valid, and broadcasts only its mask."""
    if not 2 <= len(mask.shape) <= query.ndim == key.ndim == value.ndim <= 4:
        return False
    q, k, v, m = ((1,) * (4 - len(x.shape)) + tuple(x.shape) for x in (query, key, value, mask))
    return (
        all(q + k + v)
        and (q[0], q[3]) == (k[0], k[3])
        and k[:3] == v[:3]
        and (q[1] == k[1] or (grouped and q[1] % k[1] == 0))
        and m[2:] == (q[2], k[2])
        and all(own in (1, size) for own, size in zip(m, q[:2]))
        and query.is_floating_point()
        and query.dtype == key.dtype == value.dtype
        and mask.dtype in (torch.bool, query.dtype)
        and query.device == key.device == value.device == mask.device
    )


def _part(tensor: Tensor, span: Interval) -> Tensor:
    return tensor.narrow(2, span[0], span[1] - span[0])


def _operands(pair: Pair, query: Tensor, blocks: Sequence[Tensor], key_heads: Tensor | None) -> list[Tensor]:
    """Grouped heads travel once, and are repeated here."""
    parts = (_part(block, pair.columns) for block in blocks)
    return [
        _part(query, pair.rows),
        *(x if key_heads is None else x.index_select(1, key_heads) for x in parts),
    ]


def _calls(pairs: list[Pair], mask: Mask) -> Iterator[tuple[Pair, Tensor | None]]:
    """The kernel's, each with its part of the mask. A pair that has a mask has all the rows."""
    for pair in pairs:
        if isinstance(mask, MaskBlocks):
            shift = pair.columns[0] - pair.keys[0]
            for rows, keys, part in mask.within(pair.keys):
                yield Pair(rows, (keys[0] + shift, keys[1] + shift), keys, False), part
        else:
            yield pair, mask if mask is None or mask.size(-1) == 1 else mask[..., slice(*pair.keys)]


def _merge(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None) -> None:
    """Fold one block's output into the running one, in the latter's wider dtype."""
    if mask is not None:
        unseen = ~(mask if mask.dtype == torch.bool else mask > -torch.inf).any(-1)
        out, lse = out.masked_fill(unseen[..., None], 0.0), lse.masked_fill(unseen, -torch.inf)
    weight = torch.sigmoid(lse - total_lse).masked_fill_(lse == -torch.inf, 0.0)
    total.lerp_(out.to(total.dtype), weight[..., None])
    torch.logaddexp(total_lse, lse, out=total_lse)


def _wide_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


class BlockwiseAttention(torch.autograd.Function):
    """The kernels' log-sum-exp carries no gradient, so autograd through the merge would be wrong."""

    @staticmethod
    def forward(ctx: Any, source: Steps, mask: Mask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        total, key_heads = _wide_zeros(query), source.key_heads(query.device)
        total_lse = total.new_full(total.shape[:3], -torch.inf)
        for pairs, blocks in source.steps((key, value)):
            for pair, part in _calls(pairs, mask):
                options = part, pair.causal, source.scale
                out, lse = source.kernel.forward(*_operands(pair, query, blocks, key_heads), *options)
                _merge(_part(total, pair.rows), _part(total_lse, pair.rows), out, lse, part)
        ctx.source, ctx.mask, out = source, mask, total.to(query.dtype)
        ctx.save_for_backward(out, total_lse.masked_fill(total_lse == -torch.inf, 0.0), query, key, value)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "ring has no second derivatives, nor has lazy_masks: use ulysses with create_graph=True"
            )
        source, (out, lse, query, *first_blocks) = ctx.source, ctx.saved_tensors
        query_grad, key_heads, grad = (
            _wide_zeros(query),
            source.key_heads(query.device),
            grad.contiguous(),
        )
        arriving: Callable[[], Sequence[Tensor]] = list
        for step, (pairs, blocks) in enumerate(source.steps(first_blocks)):
            block_grads = [_wide_zeros(block) for block in blocks]
            for pair, mask in _calls(pairs, ctx.mask):
                query_part, *block_parts = source.kernel.backward(
                    _part(grad, pair.rows),
                    *_operands(pair, query, blocks, key_heads),
                    _part(out, pair.rows),
                    _part(lse, pair.rows),
                    mask,
                    pair.causal,
                    source.scale,
                )
                _part(query_grad, pair.rows).add_(query_part)
                for total, part in zip(block_grads, block_parts):
                    if key_heads is None:
                        _part(total, pair.columns).add_(part)
                    else:
                        _part(total, pair.columns).index_add_(1, key_heads, widened(part))
            # A block's gradient follows it round the ring, and one more hop brings it home.
            for total, earlier in zip(block_grads, arriving()):
                total.add_(earlier)
            arriving = source.pass_on(block_grads, step)
        return None, None, *(grad.to(query.dtype) for grad in (query_grad, *arriving()))
