"""Seeded random programs, run side by side on plain and on sharded tensors.

A step takes a random source and a shape, and returns a description and a function. All choices are
made before the function runs, so both sides do the same thing.
"""

import math
import random

import torch
import torch.nn.functional as F

from surgery.comm.group import Group, Role
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import distribute, full_tensor


def seeds(count, trial, series):
    return range(series * 10**6 + count * trial, series * 10**6 + count * (trial + 1))


def random_layout(rng, shape, dim=None, periods=True, group=None):
    """Uneven, with empty shards and two segments now and then."""
    group, dim = group or Group.world(), rng.randrange(len(shape)) if dim is None else dim
    outer = rng.choice([1, 1, *divisors(shape[dim])]) if periods else 1
    period = shape[dim] // outer
    bounds = sorted(rng.randint(0, period) for _ in range(rng.choice([1, 1, 1, 2]) * group.size - 1))
    return Layout(group, dim, (0, *bounds, period), outer)


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0]


def random_shape_of(rng, numel):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice(divisors(numel // math.prod(shape))))
    shape.append(numel // math.prod(shape))
    rng.shuffle(shape)
    return shape


def random_slice(rng, size):
    start = rng.randrange(size)
    return slice(
        rng.choice([start, start - size]), rng.randint(start + 1, size + 1), rng.choice([1, 1, 1, 2, 3])
    )


def random_index(rng, shape):
    choices = [[slice(None), slice(None), random_slice(rng, n), rng.randrange(-n, n)] for n in shape]
    return tuple(map(rng.choice, choices))


def view_step(rng, shape):
    """Source text for an expression in ``x``."""
    n = len(shape)
    dim, other = rng.randrange(n), rng.randrange(n)
    size = shape[dim]
    return rng.choice(
        [
            f"x.reshape({random_shape_of(rng, math.prod(shape))})",
            f"x.flatten({min(dim, other)}, {max(dim, other)})",
            f"x.unflatten({dim}, ({rng.choice(divisors(size))}, -1))",
            f"x.permute({rng.sample(range(n), n)})",
            f"x.transpose({dim}, {other - n})",
            f"x[{random_index(rng, shape)}]",
            f"x[{random_index(rng, shape)}]",
            f"x.unsqueeze({rng.randint(0, n)})",
            f"x.squeeze({dim})",
            f"x.split({rng.randint(1, size)}, {dim})[{rng.choice([0, -1])}]",
            f"x.unbind({dim})[{rng.randrange(size)}]",
            f"x.expand({[2 if s == 1 else s for s in shape]})",
            f"x.unfold({dim}, {rng.randint(1, size)}, {rng.randint(1, 3)}).sum(-1)",
            f"x.diagonal(0, {dim}, {other})",
            "x.contiguous()",
            "x.clone()",
        ]
    )


def write_step(rng, shape):
    """``y`` is another tensor of the same shape, sharded differently or not at all."""
    index, dim = random_index(rng, shape), rng.randrange(len(shape))
    shuffled = f"torch.tensor({rng.sample(range(shape[dim]), shape[dim])})"
    some = rng.sample(range(-shape[dim], 0), rng.randint(1, shape[dim]))
    at = f"({'slice(None), ' * dim}torch.tensor({some}),)"
    return rng.choice(
        [
            f"x.index_copy_({dim}, {shuffled}, y)",
            f"x.index_add_({dim}, {shuffled} // 2, y, alpha=0.5)",
            f"x.index_fill_({dim}, torch.tensor({some}), 1.5)",
            f"x.__setitem__({at}, {rng.choice([f'y[{at}]', 2.0])})",
            f"x.scatter_add_({dim}, (y > 0) * {shape[dim] - 1}, y)",
            "x.add_(y)",
            "x.mul_(0.5)",
            "x.copy_(y)",
            "x.masked_fill_(y > 0, 2.0)",
            "x.clamp_(min=-0.55)",
            f"x.__setitem__({index}, y[{index}])",
            f"x.__setitem__({index}, 3.0)",
            f"x[{index}].sub_(1)",
            "x.__setitem__(y > 0.5, 0.25)",
            f"x.cumsum_({rng.randrange(len(shape))})",
        ]
    )


def compute_step(rng, shape):
    n = len(shape)
    dim, keep = rng.randrange(-n, n), rng.random() < 0.5
    dims = rng.sample(range(n), rng.randint(1, n))
    tail = tuple(shape[rng.randrange(n) :])
    corner = tuple(rng.choice([slice(None), slice(0, 1)]) for _ in shape)
    return rng.choice(
        [
            "x * y",
            f"x + y[{corner}]",
            f"x[{corner}] * y",
            "torch.where(y > 0, x, y.sin())",
            "F.silu(x) + F.leaky_relu(y) + F.gelu(x)",
            f"x.sum({dims}, {keep})",
            f"x.mean({dims}, {keep})",
            f"(x + y).amax({dims}, {keep})",
            f"(x + y).max({dim}, {keep})[0]",
            f"x.logsumexp({dims}, {keep})",
            f"x.var({dims}, correction=0, keepdim={keep})",
            f"torch.linalg.vector_norm(x + y, {rng.choice([1, 2, 3])}, {dims}, {keep})",
            f"(x + y > 0).any({dim}, {keep}).double()",
            f"x.softmax({dim})",
            f"x.cumsum({dim})",
            f"x.flip({dims})",
            f"x.roll({rng.randint(-4, 4)}, {dim})",
            f"x.repeat({[rng.randint(1, 2) for _ in shape]})",
            f"x.repeat_interleave(2, {dim})",
            f"torch.cat([x, y, x], {dim})",
            f"torch.stack([y, x], {dim})",
            "x @ y.transpose(-1, -2)",
            "x.transpose(-1, -2) @ y",
            f"F.layer_norm(x, {tail}, y[{(0,) * (n - len(tail))}], eps=0.1)",
            f"F.rms_norm(x, {tail}, y[{(0,) * (n - len(tail))}], eps=0.1)",
            f"F.linear(x, y.reshape(-1, {shape[-1]})[:3])",
            f"F.pad(x, {[rng.randint(-1, 2) for _ in range(2 * rng.randint(1, n))]}, value=0.5)",
            f"F.scaled_dot_product_attention(x, y, x + y, is_causal={keep})",
            "F.scaled_dot_product_attention(x, y, y, x @ y.transpose(-1, -2))",
            "x + torch.randn_like(x)",
            "F.dropout(x, 0.3)",
        ]
    )


def index_step(rng, shape):
    dim = rng.randrange(len(shape))
    size, lead = shape[dim], "slice(None), " * dim

    def positions(count, least=0):
        return f"torch.tensor({[rng.randrange(least, size) for _ in range(count)]})"

    longer = [n + 3 * (other == dim) for other, n in enumerate(shape)]
    return rng.choice(
        [
            f"x.index_select({dim}, {positions(rng.randint(1, 7))})",
            f"x[{lead}{positions(6, -size)}.view({random_shape_of(rng, 6)})]",
            f"x[{lead}(y.flatten()[:5] * 9).long() % {size}]",
            f"x.index_add({dim}, {positions(size)}, y)",
            f"x.index_put(({positions(1, -size)} % {shape[0]},), y[:1], {rng.random() < 0.5})",
            f"x.gather({dim}, y.argsort({dim}))",
            f"x.gather({dim}, (y[{tuple(slice(rng.randint(1, 8)) for _ in shape)}] > 0) * {size - 1})",
            f"x.scatter({dim}, y.argsort({dim}), y)",
            "x.flatten()[(y.flatten() * 2).long().sort(stable=True)[1]]",
            f"x.new_ones({longer}).index_copy_({dim}, torch.arange({size}) + 2, y)",
        ]
    )


def spatial_step(rng, shape):
    """A convolution, a norm or the like, which takes the dims for batch, channels and space.

    Its weight is ``w`` and its bias ``b``.
    """
    n = len(shape) - 2

    def each(*options):
        return tuple(rng.choice(options) for _ in range(n))

    linear = ["linear", "bilinear", "trilinear"][n - 1]
    scales = tuple(rng.choice([0.5, 1.0, 1.3 if size > 3 else 2.5, 2.0, 2.0, 3.0]) for size in shape[2:])
    target = rng.choice([f"size={each(1, 2, 5, 8, 13, 20)}", f"scale_factor={scales}"])
    # Torch's backward writes out of bounds if a dilated window holds only padding.
    dilation = tuple(rng.choice([1, 1, min(size, 2)]) for size in shape[2:])
    window = f"{each(1, 2, 3, 4)}, {each(1, 2, 3)}, {each(0, 0, 1, 2)}"
    flag, other = rng.random() < 0.5, rng.random() < 0.5
    pads = [rng.randint(0, 3) for _ in range(2 * n)]
    return rng.choice(
        [
            f"F.conv{n}d(x, w, b, {each(1, 2, 3)}, {each(0, 1, 3)}, {each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, {each(1, 2, 4)}, {each(0, 1, 2)}, dilation={each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, stride={each(2, 3)}, output_padding={each(0, 1)})",
            f"F.pad(x, {pads}, {rng.choice(['constant', 'reflect', 'replicate', 'circular'])!r})",
            f"F.interpolate(x, {target}, mode={rng.choice(['nearest', 'nearest-exact', 'area'])!r})",
            f"F.interpolate(x, {target}, mode={linear!r}, align_corners={flag})",
            f"F.interpolate(x, {target}, mode='bicubic', align_corners={flag})",
            f"F.max_pool{n}d(x, {window}, {dilation}, ceil_mode={flag})",
            f"F.avg_pool{n}d(x, {window}, {flag}, {other})",
            f"F.adaptive_avg_pool{n}d(x, {each(1, 2, 5, None) if n > 1 else 3})",
            f"F.group_norm(x, {rng.choice(divisors(shape[1]))}, b, b * b)",
            "F.instance_norm(x, weight=b, bias=b * b)",
            f"F.batch_norm(x, b.detach() * 2, b.detach().exp(), b, b * b, {flag})",
            "F.prelu(x, b)",
            *(["F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)"] * (n == 2)),
        ]
    )


MIXED = 2 * [view_step, spatial_step] + 3 * [compute_step] + [index_step, write_step]


def weight_shapes(rng, shape):
    return {"w": [shape[1], shape[1], *(rng.randint(1, 4) for _ in shape[2:])], "b": [shape[1]]}


def uses(source, name):
    return name in compile(source, "<step>", "eval").co_names


class Comparison:
    """Inputs and values on both sides. ``check`` compares all values, then all gradients."""

    def __init__(self, seed, strict=False, grad=True, context=None):
        self.rng, self.seed, self.grad = random.Random(seed), seed, grad
        self.context = context or Context(strict=strict, defers=True)
        self.leaves, self.values, self.log = [], [], []
        torch.manual_seed(seed)

    def tensor(self, shape, layout=None):
        """A pair of equal tensors, the second one sharded by ``layout`` if there is one."""
        data = torch.randn(shape, dtype=torch.float64)
        plain, other = (data.clone().requires_grad_(self.grad) for _ in range(2))
        self.leaves.append((plain, other))
        self.log.append(f"new {tuple(shape)} {layout}")
        return plain.clone(), other.clone() if layout is None else distribute(other, layout, self.context)

    def nested(self, shape, groups):
        """As ``tensor``, sharded by some of ``groups``, from the outermost in. Inner ones do so evenly."""
        chosen = [group for group in groups if self.rng.random() < 0.75]
        plain, other = self.tensor(shape, random_layout(self.rng, shape, group=chosen[0]) if chosen else None)
        for group in chosen[1:]:
            self.log.append(f"  and sharded along dim {(dim := self.rng.randrange(len(shape)))}")
            other = shard_evenly(other, group, dim, self.context)
        return plain, other

    def on_grid(self, shape, groups, dims):
        """As ``tensor``, sharded by each of ``groups`` along its own dim, unevenly at every level."""
        layouts = [random_layout(self.rng, shape, dim, dim == 0, group) for dim, group in zip(dims, groups)]
        plain, other = self.tensor(shape)
        self.log.append(f"  under {layouts}")
        return plain, distribute(other, layouts[0], self.context, *layouts[1:])

    def run(self, source, **pairs):
        """Evaluate ``source`` on both sides, unless plain torch refuses it."""
        self.log.append(source)
        results = []
        for side in 0, 1:
            names = {"torch": torch, "F": F} | {name: pair[side] for name, pair in pairs.items()}
            torch.manual_seed(self.seed + len(self.log))
            try:
                results.append(eval(source, names))
            except (RuntimeError, IndexError, ValueError):
                if side:
                    raise
                self.log.pop()
                return
            if results[0] is not None and not 0 < results[0].numel() < 20_000:
                return
        if results[0] is not None:
            self.values.append(tuple(results))

    def check(self):
        wholes = [(plain, full_tensor(other)) for plain, other in self.values]
        for index, (plain, other) in enumerate(wholes):
            assert type(other) is torch.Tensor
            torch.testing.assert_close(other, plain, equal_nan=True, msg=lambda m, i=index: f"value {i}: {m}")
        if not (wholes := [pair for pair in wholes if pair[0].requires_grad]):
            return
        weights = [torch.randn(plain.shape, dtype=plain.dtype) for plain, _ in wholes]
        for side in 0, 1:
            try:
                sum((pair[side] * weight).sum() for pair, weight in zip(wholes, weights)).backward()
            except RuntimeError:
                if side:
                    raise
                return  # the program overwrote something that its backward needs
        for plain, other in self.leaves:
            if plain.grad is not None and plain.grad.isfinite().all():
                assert type(other.grad) is torch.Tensor
                torch.testing.assert_close(other.grad, plain.grad, rtol=1e-6, atol=1e-6)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        try:
            if error is None:
                self.check()
        except Exception as failure:
            error = failure
        if isinstance(error, Exception):
            raise AssertionError("\n".join([f"seed {self.seed}:", *self.log])) from error


def run_program(seed, steps, grad=True, groups=None, context=None):
    def operand(shape, may_be_plain):
        if groups and groups[0].role is Role.POSITIONS and len(shape) >= len(groups) and rng.random() < 0.7:
            return both.on_grid(shape, groups, rng.sample(range(len(shape)), len(groups)))
        if groups:
            return both.nested(shape, groups)
        return both.tensor(
            shape,
            rng.choice([None, random_layout(rng, shape)]) if may_be_plain else random_layout(rng, shape),
        )

    with Comparison(seed, grad=grad, context=context) as both:
        rng = both.rng
        shape = [rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.choice([1, 2, 3, 3, 4, 4]))]
        both.values.append(operand(shape, may_be_plain=False))
        for _ in range(8):
            index = rng.choice([-1, rng.randrange(len(both.values))])
            x, step = both.values[index], rng.choice(steps)
            shape = x[0].shape
            expanded = any(line.startswith("x.expand") for line in both.log)
            if not shape or (step is write_step and expanded):
                continue
            if step is spatial_step and (not 3 <= len(shape) <= 5 or shape[1] > 8):
                step = view_step
            source = step(rng, shape)
            if grad and source.startswith(("x.split", "x.unbind")):
                source += ".clone()"  # autograd forbids writes to the base of several views
            shapes = {"y": shape} | (weight_shapes(rng, shape) if step is spatial_step else {})
            used = {name: operand(shapes[name], may_be_plain=True) for name in shapes if uses(source, name)}
            both.log.append(
                f"x = value {index % len(both.values)}, {tuple(shape)}, {getattr(x[1], 'cut', None)}"
            )
            both.run(source, x=x, **used)
