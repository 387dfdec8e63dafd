"""``chunk_tokens`` on one device."""

import copy
import gc
import io
import pickle
import random
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from programs import seeds
from support.chunk_tokens import (
    CHUNKED,
    WIDE,
    WIDTH,
    WORDS,
    Rows,
    Tiny,
    batch,
    check_training,
    flat_loss,
    was_chunked,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery


def loss_of(model):
    return model(*batch())[0]


def class_weights():
    return torch.linspace(0.5, 2, WORDS)


LOSSES = {
    "mean": flat_loss,
    "sum": lambda x, y: flat_loss(x, y, reduction="sum") / torch.tensor(7),
    "none": partial(flat_loss, reduction="none"),
    "weighted": lambda x, y: flat_loss(x, y, weight=class_weights()),
    "smoothed": lambda x, y: flat_loss(x, y, weight=class_weights(), label_smoothing=0.1),
    "another ignored": lambda x, y: flat_loss(x, y.clamp(min=3), ignore_index=3),
    "shifted": lambda x, y: flat_loss(x[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
    "capped": lambda x, y: flat_loss(torch.tanh(x / 3) * 3, y),
    "padded vocabulary": lambda x, y: flat_loss(x[:, :, :40].contiguous(), y.clamp(max=39)),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "permuted": lambda x, y: nn.CrossEntropyLoss(reduction="none")(x.permute(0, 2, 1).contiguous(), y),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, dim=2).flatten(0, 1), y.flatten()),
    "z-loss": lambda x, y: flat_loss(x, y) + x.logsumexp(-1).square().mean(),
    "picked": lambda x, y: x.log_softmax(-1).gather(2, y.clamp(min=0)[..., None]),
    "one sample": lambda x, y: F.cross_entropy(x[1], target=y[1]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_never_has_all_logits(name):
    assert was_chunked(check_training(Tiny(LOSSES[name]), loss_of), WIDE, WORDS)


def test_soft_labels_and_no_label_at_all():
    def soft(x, y):
        return F.cross_entropy(x.flatten(0, 1), torch.rand(y.numel(), WORDS), class_weights())

    check_training(Tiny(soft), loss_of)
    model = surgery.apply_passes(Tiny(), [CHUNKED])
    ids, labels = batch()
    (loss := model(ids, torch.full_like(labels, -100))[0]).backward()
    assert loss.isnan() and not model.head.weight.grad.any()


def test_a_loss_outside_the_model():
    ids, labels = batch()
    assert was_chunked(check_training(Tiny(), lambda model: flat_loss(model(ids)[1], labels)), WIDE, WORDS)


def test_logits_beside_the_loss_have_their_gradient():
    def step(model):
        loss, logits = model(*batch())
        return loss + logits.square().mean()

    check_training(Tiny(), step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    assert was_chunked(check_training(Tiny(reentrant=reentrant), loss_of), WIDE, WORDS)
    check_training(Tiny(partial(checkpoint, flat_loss, use_reentrant=reentrant)), loss_of)


def test_autocast_and_half_precision():
    def step(model):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            return loss_of(model)

    assert was_chunked(check_training(Tiny(), step, tolerance=4e-3), WIDE, WORDS)
    assert was_chunked(check_training(Tiny().bfloat16(), loss_of, tolerance=4e-3), WIDE, WORDS)


def test_many_chunks_do_not_swamp_a_half_precision_gradient():
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)).bfloat16()
    surgery.apply_passes(model, [("chunk_tokens", {"tokens": 1})])
    model(torch.ones(512, 2, dtype=torch.bfloat16)).sum().backward()
    assert model[1].bias.grad.tolist() == [512, 512]


class Mlp(nn.Module):
    def __init__(self, middle, *modules):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDE), nn.Parameter(torch.randn(WIDE, WIDTH))
        self.scale, self.middle, self.more = nn.Parameter(torch.rand(WIDE)), middle, nn.ModuleList(modules)

    def forward(self, x):
        return self.middle(self.up(x), self) @ self.down


def mlp_step(model):
    return model(torch.randn(3, 7, WIDTH))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        return ctx.mark_dirty(x.mul_(2)) or x if in_place else x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def written_through_a_view(h, _):
    view, before = h[:, 1:], h + 1
    view.mul_(2)
    return h * before


def with_gradient_hook(h, _):
    h.register_hook(lambda grad: grad * 3)
    return h.tanh()


def gated(h, _):
    a, b = h.chunk(2, -1)
    return F.linear(a * F.gelu(b), torch.ones(WIDE, WIDE // 2))


BY_TOKEN = {
    "gelu": lambda h, _: F.gelu(h, approximate="tanh"),
    "gelu by hand": lambda h, _: 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * torch.pow(h, 3.0)))),
    "scaled": lambda h, m: (1 - h) * m.scale / 2,
    "by keyword": lambda h, m: torch.sub(h, other=m.scale),
    "layer norm": lambda h, m: F.layer_norm(h, (WIDE,), m.scale),
    "norm by hand": lambda h, _: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1),
    "no dropout": lambda h, _: F.dropout(F.dropout(h, 0.0), 0.5, training=False),
    "flattened": lambda h, _: h.view(-1, WIDE).relu().view(3, 7, WIDE),
    "shifted tokens": lambda h, _: (h[:, 1:] * h[:, :-1]).sigmoid(),
    "cast": lambda h, m: h.to(torch.float64).sin().type_as(m.scale),
    "softmax": lambda h, _: h.softmax(-1),
    "gated": gated,
}
WHOLE = {
    "dropout": lambda h, _: F.dropout(h, 0.5),
    "running sum": lambda h, _: h.cumsum(1),
    "softmax over tokens": lambda h, _: h.softmax(1),
    "norm over tokens": lambda h, _: F.layer_norm(h, h.shape[1:]),
    "mean over tokens": lambda h, _: h - h.mean(1, keepdim=True),
    "positions": lambda h, _: h + torch.arange(7)[:, None],
    "in place": lambda h, _: F.relu(h * 1, inplace=True),
    "in place, through a view": written_through_a_view,
    "a function": lambda h, _: Doubled.apply(h, False),
    "a function in place": lambda h, _: Doubled.apply(h * 1, True).sin(),
    "a function that returns its input": lambda h, _: Reversed.apply(h) + h.tanh(),
    "gradient hook": with_gradient_hook,
    "no gradient": lambda h, _: h * torch.no_grad()(torch.sigmoid)(h),
    "detached": lambda h, _: h * h.detach(),
    "branch": lambda h, _: h.sin() if h.sum() > 0 else h.cos(),
}


@pytest.mark.parametrize("name", BY_TOKEN)
def test_operations_on_each_token_run_in_chunks(name):
    most = check_training(Mlp(BY_TOKEN[name]), mlp_step)
    assert most[WIDE] < 3 * 6 or name == "gated"  # whose weight has as many rows


@pytest.mark.parametrize("name", WHOLE)
def test_other_operations_run_whole(name):
    check_training(Mlp(WHOLE[name]), mlp_step)


def test_random_stretches(trial):
    known = {**BY_TOKEN, **WHOLE}
    for seed in seeds(12, trial, 181):
        choose = random.Random(seed)
        names = choose.choices(sorted(known.keys() - {"shifted tokens", "gelu by hand"}), k=4)
        skip = choose.randrange(4)

        def middle(h, module, names=names, skip=skip):
            values = [h]
            for name in names:
                values.append(known[name](values[-1] * 1, module))
            return values[-1] + values[skip]

        step = mlp_step
        if choose.random() < 0.5:
            step = partial(checkpoint, mlp_step, use_reentrant=False)
        passes = [("chunk_tokens", {"tokens": choose.randint(1, 22)})]
        check_training(Mlp(middle), step, passes, 1e-4)


def test_a_stateful_module_runs_once_on_all_tokens():
    model = Mlp(lambda h, m: m.more[0](h.flatten(0, 1)), nn.BatchNorm1d(WIDE))
    reference = copy.deepcopy(model)
    surgery.apply_passes(model, [CHUNKED])
    for each in model, reference:
        torch.manual_seed(0)
        mlp_step(each).sum().backward()
    for actual, expected in zip(model.buffers(), reference.buffers()):
        assert_same(actual, expected)


def test_hooks_run_once_and_see_all_tokens():
    model, seen = Tiny(), []
    block = model.blocks[0]
    block.gate.register_forward_hook(lambda _, args, out: out * 2)
    block.act.register_forward_hook(lambda _, args, out: seen.append(out.detach()))
    model.blocks[1].act.register_full_backward_hook(lambda _, given, grads: seen.append(grads[0]))
    check_training(model, loss_of)
    assert len(seen) == 4
    assert_same(seen[2], seen[0])
    assert_same(seen[3], seen[1])


def test_second_derivatives():
    def penalty(model):
        x = torch.randn(3, 7, WIDTH, requires_grad=True)
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    check_training(Mlp(BY_TOKEN["gelu"]), penalty)


@pytest.fixture
def models():
    model = Tiny()
    return surgery.apply_passes(copy.deepcopy(model), [CHUNKED]), model(*batch())[1].detach()


def test_logits_can_be_read_until_the_weights_change(models):
    model, expected = models
    loss, logits = model(*batch())
    loss.backward()
    with Rows() as rows:
        assert logits.shape == expected.shape and logits.requires_grad and "shape=" in repr(logits)
        assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert was_chunked(rows.most, WORDS)
    kept = logits.detach()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.save(logits, file := io.BytesIO())
    for x in kept, logits.detach(), torch.load(io.BytesIO(file.getvalue())).detach():
        assert_same(x, expected)


@pytest.mark.parametrize("how", ["step", "fused", "data", "assigned"])
def test_logits_refuse_to_be_read_later(models, how):
    model, _ = models
    loss, logits = model(*batch())
    loss.backward()
    weight = model.head.weight
    if how == "data":
        weight.data.sub_(weight.grad)
    elif how == "assigned":
        weight.data = weight.data - weight.grad
    else:
        torch.optim.AdamW(model.parameters(), fused=how == "fused").step()
    for read in logits.tolist, partial(logits.argmax, -1):
        with pytest.raises(RuntimeError, match="before the optimizer's step"):
            read()


def test_a_gradient_that_would_be_missed_is_refused(models):
    loss, logits = models[0](*batch())
    for ask in logits.retain_grad, partial(torch.autograd.grad, loss, logits, allow_unused=True):
        with pytest.raises(RuntimeError, match="gone past this tensor"):
            ask()

    def written_then_taken(h, _):
        h.mul_(2)
        return Doubled.apply(h, False)

    with pytest.raises(RuntimeError, match="can't follow a write"):
        mlp_step(surgery.apply_passes(Mlp(written_then_taken), [CHUNKED])).sum().backward()


def test_inference(models):
    model, expected = models
    ids, labels = batch()
    with torch.no_grad():
        assert_same(model(ids)[1], expected)
        with Rows() as rows:
            loss = model(ids, labels)[0]
        assert_same(loss, flat_loss(expected, labels))
    assert was_chunked(rows.most, WIDE, WORDS)
    with torch.inference_mode():
        assert_same(model(ids, labels)[1], expected)
    assert "inference mode" in str(surgery.report(model))


def test_nothing_outlives_the_results(models):
    model, inputs = models[0], []
    model.head.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    gc.disable()
    try:
        loss_of(model).backward()
        assert inputs[0]() is None
    finally:
        gc.enable()


def test_exclude_include_undo_and_pickle():
    most = check_training(Tiny(), loss_of, [("chunk_tokens", {"tokens": 4, "exclude": "head"})])
    assert was_chunked(most, WIDE) and not was_chunked(most, WORDS)
    most = check_training(model := Tiny(), loss_of, [("chunk_tokens", {"tokens": 4, "include": "head"})])
    assert was_chunked(most, WORDS) and not was_chunked(most, WIDE)
    assert_same(loss_of(pickle.loads(pickle.dumps(model))), loss_of(model))
    surgery.undo(model)
    assert type(model(*batch())[1]) is torch.Tensor


def test_invalid_calls_raise_as_they_would():
    with pytest.raises(ValueError, match="at least one token"):
        surgery.apply_passes(Tiny(), [("chunk_tokens", {"tokens": 0})])
    model = surgery.apply_passes(Tiny(), [CHUNKED])
    ids, labels = batch()
    with pytest.raises(ValueError, match="batch_size"):
        model(ids, labels[:1])
    with pytest.raises(RuntimeError, match="invalid for input"):
        model(ids)[1].view(5, WORDS)
    with pytest.raises(IndexError, match="out of bounds"):
        model(ids, labels + 1000)
