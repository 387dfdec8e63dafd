"""A small transformer with the kinds of layers that real ones have, and ways to compare its training."""

import copy

import torch
import torch.nn.functional as F
from helpers import apply_to_any_size, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery
from surgery.sharding.tensor import full_tensor


class Attention(nn.Module):
    """Grouped heads and a norm across heads; or one fused projection."""

    def __init__(self, dim, heads, key_heads, fused):
        super().__init__()
        self.heads, self.size = heads, dim // heads
        self.widths = [dim, key_heads * self.size, key_heads * self.size]
        self.inputs = nn.ModuleList(nn.Linear(dim, n) for n in ([sum(self.widths)] if fused else self.widths))
        self.norm, self.out = nn.RMSNorm(dim), nn.Linear(dim, dim)

    def forward(self, x):
        parts = [layer(x) for layer in self.inputs]
        q, k, v = parts if len(parts) == 3 else parts[0].split(self.widths, -1)
        q, k, v = (t.unflatten(-1, (-1, self.size)).transpose(1, 2) for t in (self.norm(q), k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(out.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim, heads, key_heads, fused, dropout):
        super().__init__()
        self.modulation, self.norm = nn.Linear(dim, 2 * dim), nn.LayerNorm(dim)
        self.attention, self.dropout = Attention(dim, heads, key_heads, fused), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x, condition):
        scale, shift = self.modulation(condition)[:, None].chunk(2, -1)
        x = x + self.attention(self.norm(x) * (1 + scale) + shift)
        gate, value = self.up(x).chunk(2, -1)
        return x + self.dropout(self.down(F.silu(gate) * value))


class Stack(nn.Module):
    """The output of the first block skips to the head."""

    def __init__(self, depth=4, dim=24, heads=6, key_heads=2, fused=False, dropout=0.0, checkpointed=False):
        super().__init__()
        self.stem, self.head, self.checkpointed = nn.Linear(5, dim), nn.Linear(dim, 3), checkpointed
        self.blocks = nn.ModuleList(Block(dim, heads, key_heads, fused, dropout) for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        condition, skip = x[:, 0].tanh(), None
        for block in self.blocks:
            x = (
                checkpoint(block, x, condition, use_reentrant=False)
                if self.checkpointed
                else block(x, condition)
            )
            skip = x.sin() if skip is None else skip
        return self.head(x + skip)


class Calling(nn.Module):
    """Its forward is ``function(self, x)``."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def full_gradients(model):
    return {name: full_tensor(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(model, reference):
    actual, expected = full_gradients(model), full_gradients(reference)
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(grad.abs().max().item() for grad in expected.values())
    for name, grad in expected.items():
        assert_same(actual[name], grad, 2e-3, floor)


def check_training(model, passes, *batches, strict=True, **options):
    """A step with momentum and clipping for each batch, against a copy; then ``undo``."""
    reference, keys = copy.deepcopy(model), list(model.state_dict())
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    apply_to_any_size(model, passes, strict=strict, **options)
    assert list(model.state_dict()) == keys
    for step, batch in enumerate(batches):
        runs = []
        for module, optimizer in zip((model, reference), optimizers):
            torch.manual_seed(step)
            optimizer.zero_grad()
            x = batch.clone().requires_grad_()
            (out := module(x)).square().mean().backward()
            runs.append(
                (
                    out.detach(),
                    x.grad,
                    torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5),
                    torch.rand(1),
                )
            )
        for actual, expected in zip(*runs):
            assert_same(actual, expected, 1e-3)
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
    found = surgery.report(model)
    surgery.undo(model)
    for (name, actual), expected in zip(model.state_dict().items(), reference.state_dict().values()):
        assert name in keys
        assert_same(actual, expected, 1e-3)
    assert all(type(p) is nn.Parameter for p in model.parameters())
    return found


def held_share(module):
    """The share of the parameters' bytes that this rank's memory holds."""
    parts = (p.to_local() if hasattr(p, "to_local") else p for p in module.parameters())
    return sum(p.untyped_storage().nbytes() for p in parts) / sum(p.numel() * 4 for p in module.parameters())
