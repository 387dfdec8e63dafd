"""``chunk_tokens`` when something changes, or watches a gradient, between a product and its use."""

import copy

import pytest
import torch
from helpers import assert_same
from support.chunk_tokens import CHUNKED, WIDE, WIDTH, check_training
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery


class Head(nn.Module):
    def __init__(self, rest=lambda model, x, h: h):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, WIDE), nn.Tanh(), nn.Linear(WIDE, WIDTH)
        self.rest = rest

    def forward(self, x):
        return self.rest(self, x, self.up(x))


def mlp(model, x, h):
    return model.down(model.act(h))


def chunked(*rest):
    return surgery.apply_passes(Head(*rest), [CHUNKED])


def tokens():
    return torch.randn(3, 7, WIDTH)


def in_a_function(function, h):
    return checkpoint(function, h, use_reentrant=True)


WRITES = {
    "scaled": lambda model, x: model.up.weight.data.mul_(2),
    "negated": lambda model, x: model.up.weight.data.neg_(),
    "reordered": lambda model, x: model.up.bias.data.copy_(model.up.bias.data.flip(0)),
    "one bit": lambda model, x: model.up.weight.data.view(torch.int16)[0, 0].add_(1),
    "frozen": lambda model, x: model.requires_grad_(False),
    "input": lambda model, x: x.data.add_(1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_change_that_torch_does_not_count(name):
    def written(model, x, h):
        WRITES[name](model, x)
        return mlp(model, x, h)

    with pytest.raises(RuntimeError, match="changed, frozen or freed"):
        chunked(written).bfloat16()(tokens().bfloat16())
    logits = (model := chunked().bfloat16())(x := tokens().bfloat16())
    WRITES[name](model, x)
    with pytest.raises(RuntimeError, match="changed, frozen or freed"):
        logits.tolist()


@pytest.mark.parametrize("rest", [mlp, lambda model, x, h: in_a_function(torch.clone, h)])
def test_a_weight_that_changes_before_the_backward_pass(rest):
    out = (model := chunked(rest))(tokens())
    model.up.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        out.sum().backward()


def test_weights_that_were_frozen_for_the_call_get_no_gradient():
    logits = (model := chunked()).requires_grad_(False)(x := tokens().requires_grad_())
    model.requires_grad_(True)
    (logits.logsumexp(-1).sum() + logits.sum()).backward()
    assert model.up.weight.grad is None and x.grad is not None


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_a_node():
    model = Head(mlp)
    model.act.register_backward_hook(lambda _, grads, given: (grads[0].clamp(min=0),))
    check_training(model, lambda model: model(tokens()))


@pytest.mark.parametrize("same", [torch.Tensor.float, torch.Tensor.contiguous])
def test_an_operation_that_returns_its_input_keeps_the_history(same):
    def rest(model, x, h):
        return in_a_function(model.down, torch.no_grad()(same)(h))

    check_training(Head(rest), lambda model: model(tokens()))


def test_a_gradient_that_a_function_would_hide_is_refused():
    logits = chunked()(tokens())
    same, loss = logits.float(), in_a_function(torch.sin, logits.tanh()).sum()
    for ask in logits.retain_grad, same.retain_grad, lambda: torch.autograd.grad(loss, logits):
        with pytest.raises(RuntimeError, match="gone past this tensor"):
            ask()
    logits = chunked()(tokens())
    later = logits.tanh()
    logits.register_hook(lambda grad: grad * 3)
    with pytest.raises(RuntimeError, match="would miss what comes through"):
        in_a_function(torch.sin, later)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "start", [torch.Tensor.requires_grad_, lambda h: h.add_(torch.ones(1).requires_grad_())]
)
def test_a_history_that_starts_in_place_is_not_lost_in_a_function(start):
    start(logits := chunked().requires_grad_(False)(tokens()))
    with pytest.raises(RuntimeError, match="can't follow a write"):
        in_a_function(torch.sin, logits)


def test_batched_gradients():
    model, x = chunked(mlp), tokens()
    surgery.undo(untouched := copy.deepcopy(model))
    assert_same(*(torch.autograd.functional.jacobian(each, x, vectorize=True) for each in (model, untouched)))
