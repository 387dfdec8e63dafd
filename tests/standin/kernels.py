"""What the stand-ins in ``libraries`` have in place of compiled code, and how a test installs them.

The stand-ins have the libraries' module names, signatures and layers: a Python function, an
``autograd.Function``, an operator. None of their code is the libraries' own.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

LIBRARIES = Path(__file__).with_name("libraries")


class Launch(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int


launches: list[Launch] = []


@contextmanager
def installed():
    """Inside, the libraries can be imported. None of them has been."""
    names = {path.stem for path in LIBRARIES.iterdir()}
    with mock.patch.object(sys, "path", [str(LIBRARIES), *sys.path]):
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] in names]:
                del sys.modules[name]


def read_memory(*tensors):
    """As an extension does, which knows nothing of subclasses."""
    for x in tensors:
        if isinstance(x, torch.Tensor):
            assert type(x) in (torch.Tensor, torch.nn.Parameter), type(x)
            assert x.data_ptr() and (x.stride(-1) == 1 or x.size(-1) == 1)


def launch(q, k, v, lengths=None, **options):
    """The output, and the log-sum-exp as (batch, heads, queries). With ``lengths`` there is no batch dim."""
    read_memory(q, k, v, *options.values())
    if lengths is None:
        launches.append(Launch(q.size(0), q.size(1), k.size(1), q.size(2)))
        return _attention(q, k, v, **options)
    launches.append(Launch(len(lengths[0]) - 1, q.size(0), k.size(0), q.size(1)))
    assert (lengths[0][-1], lengths[1][-1]) == (q.size(0), k.size(0))
    parts = [
        _attention(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        for (a, b), (c, d) in zip(*map(pairwise, lengths), strict=True)
    ]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


def _attention(
    q,
    k,
    v,
    scale=None,
    causal=False,
    window=(-1, -1),
    slopes=None,
    bias=None,
    sinks=None,
    descale=None,
    p=0.0,
):
    assert q.size(0) == k.size(0) and q.size(2) % k.size(2) == 0
    if descale is not None:
        assert descale.shape == (k.size(0), k.size(2))
        k = k * descale[:, None, :, None]
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    scores = torch.einsum("bshd,bthd->bhst", q, k) * (q.size(3) ** -0.5 if scale is None else scale)
    ahead = torch.arange(k.size(1)) - torch.arange(k.size(1) - q.size(1), k.size(1))[:, None]
    if slopes is not None:
        assert slopes.shape in ((q.size(2),), (q.size(0), q.size(2)))
        scores = scores - slopes[..., None, None] * ahead.abs()
    if bias is not None:
        scores = scores + bias.expand(scores.shape)
    left, right = window[0], 0 if causal else window[1]
    scores = scores.masked_fill((ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0), -1e30)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        assert sinks.shape == (q.size(2),)
        lse = torch.logaddexp(lse, sinks[:, None])
    weights = F.dropout((scores - lse[..., None]).exp(), p)
    return torch.einsum("bhst,bthd->bshd", weights, v).contiguous(), lse


class Fused(torch.autograd.Function):
    """Runs ``function(*tensors)`` where autograd can't see it. Only its first result has a gradient."""

    @staticmethod
    def forward(ctx, function, *tensors):
        ctx.function, ctx.rng = function, torch.get_rng_state()
        ctx.save_for_backward(*tensors)
        return function(*tensors)

    @staticmethod
    def backward(ctx, grad, *_):
        read_memory(grad.contiguous())
        tensors = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(ctx.rng)
            return None, *torch.autograd.grad(ctx.function(*tensors)[0], tensors, grad)
