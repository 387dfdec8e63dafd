"""Models for ``chunk_tokens``, and ways to compare them and to see what they allocate."""

import copy
import weakref

import torch
import torch.nn.functional as F
from helpers import assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import surgery
from surgery.sharding.tensor import full_tensor

WIDTH, WIDE, WORDS, TOKENS = 8, 36, 52, 4
CHUNKED = ("chunk_tokens", {"tokens": TOKENS})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE)
        self.act, self.down = nn.SiLU(), nn.Linear(WIDE, WIDTH)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.gate(x)) * self.up(x))


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.float().view(-1, logits.size(-1)), labels.view(-1), **options)


class Tiny(nn.Module):
    """A language model with a tied head, which returns its loss and its logits."""

    def __init__(self, loss=flat_loss, reentrant=None):
        super().__init__()
        self.table, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight, self.loss, self.reentrant = self.table.weight, loss, reentrant

    def forward(self, ids, labels=None):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        logits = self.head(x)
        return None if labels is None else self.loss(logits, labels), logits


def batch(samples=2, length=19):
    generator = torch.Generator().manual_seed(length)
    ids, labels = torch.randint(WORDS, (2, samples, length), generator=generator, device="cpu")
    labels[:, 1::5] = -100
    return ids.to(torch.get_default_device()), labels.to(torch.get_default_device())


def trained(model, step):
    """The result of ``step(model)``, and the gradients of a sum over it."""
    torch.manual_seed(1)
    model.zero_grad()
    out = step(model)
    (out.float() * torch.linspace(1, 2, out.numel()).view(out.shape)).sum().backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return out.detach(), grads


def check_training(model, step, passes=(CHUNKED,), tolerance=1e-5, times=1, **options):
    """Compare with a copy. It returns the most rows that a tensor of each width has had."""
    out, grads = trained(copy.deepcopy(model), step)
    surgery.apply_passes(model, list(passes), **options)
    for _ in range(times):
        with Rows() as rows:
            actual, actual_grads = trained(model, step)
        assert_same(actual, out, tolerance)
        assert actual_grads.keys() == grads.keys()
        floor = 1e-2 * max(grad.abs().max().item() for grad in grads.values())
        for name, grad in grads.items():
            assert_same(full_tensor(actual_grads[name]), grad, 10 * tolerance, floor)
    return rows.most


class Rows(TorchDispatchMode):
    """By width, the most rows of any tensor that has memory."""

    def __init__(self):
        super().__init__()
        self.most = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and out.ndim > 1 and out.numel() and not out.is_meta:
            self.most[out.size(-1)] = max(self.most.get(out.size(-1), 0), out.numel() // out.size(-1))
        return out


class Peak(TorchDispatchMode):
    """The most bytes that the results of operators have taken at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        results = out if isinstance(out, (tuple, list)) else [out]
        self.live.update(x.untyped_storage() for x in results if type(x) is torch.Tensor and not x.is_meta)
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return out


def was_chunked(most, *widths):
    """A weight's transpose has ``WIDTH`` rows."""
    return all(most[width] <= max(WIDTH, TOKENS) for width in widths)
