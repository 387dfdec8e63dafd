"""``cfg_parallel`` on models that keep state from call to call, and on models that take lists."""

import copy
import random
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, counted, rank
from stacks import Block
from support.costs import Traffic
from support.guidance import check_requests, guided, reasons
from torch import nn

from surgery import apply_passes, report, undo


class Denoiser(nn.Module):
    """Its subclasses keep state in ``run``."""

    def __init__(self, dim=24):
        super().__init__()
        self.stem, self.head = nn.Linear(5, dim), nn.Linear(dim, 5)
        self.blocks = nn.ModuleList(Block(dim, 6, 2, False, 0.0) for _ in range(2))
        self.eval().reset()

    def reset(self):
        pass

    def forward(self, latents, prompt):
        return self.head(self.run(self.stem(latents), self.stem(prompt)[:, 0]))

    def run(self, x, condition):
        for block in self.blocks:
            x = block(x, condition)
        return x


def request(seed, **options):
    def run(model):
        try:
            return guided(model, seed, **options)
        finally:
            model.reset()

    return run


class EvenAndOdd(Denoiser):
    """As TeaCache: one counter tells the branches apart, and starts as an attribute of the class."""

    calls, fails_at = 0, None

    def reset(self):
        self.calls, self.inputs, self.errors = 0, [None, None], [0.0, 0.0]
        self.residual_even = self.residual_odd = None

    def run(self, x, condition):
        self.is_even = self.calls % 2 == 0
        branch, name = int(not self.is_even), "residual_even" if self.is_even else "residual_odd"
        if self.inputs[branch] is not None:
            self.errors[branch] += ((x - self.inputs[branch]).abs().mean() / x.abs().mean()).item()
        self.inputs[branch] = x.clone()
        if self.calls == self.fails_at:
            raise ZeroDivisionError("a bad request")
        if self.calls < 2 or self.errors[branch] > 0.3:
            setattr(self, name, super().run(x, condition) - x)
            self.errors[branch] = 0.0
        self.calls += 1
        return x + getattr(self, name)


def failing_at(calls):
    def run(model):
        model.fails_at = calls
        try:
            return request(9)(model)
        finally:
            model.fails_at = None

    return run


def interrupted(model):
    def call(model, latents, prompt, step, branch):
        return 1 / 0 if (step, branch) == (2, 1) else model(latents, prompt)

    return request(8, call=call)(model)


@pytest.mark.ranks(2, 4)
def test_a_counter_with_state_for_even_and_odd_calls(world_size):
    requests = [request(0), request(1, branches=1), request(2), failing_at(4), failing_at(5), interrupted]
    passes = ["cfg_parallel", "ulysses"][: world_size // 2]
    share = check_requests(EvenAndOdd(), passes, [*requests, request(3), request(4, steps=8)])
    assert share < 1.25 / world_size


@pytest.mark.ranks(2)
def test_in_inference_mode():
    for model in EvenAndOdd(), InPlace():
        check_requests(model, ["cfg_parallel"], [torch.inference_mode()(request(seed)) for seed in range(2)])
        assert report(model).passes[0].last_call.startswith("branch 2")


@pytest.mark.ranks(3)
def test_three_branches():
    class Counting(Denoiser):
        def reset(self):
            self.state = SimpleNamespace(calls=0, last={})

        def run(self, x, condition):
            branch, self.state.calls = self.state.calls % 3, self.state.calls + 1
            self.state.last[branch] = super().run(x, condition) + 0.5 * self.state.last.get(branch, 0)
            return self.state.last[branch]

    requests = [request(0, branches=3), request(1, branches=2), *[request(2, branches=3)] * 2]
    assert check_requests(Counting(), ["cfg_parallel"], requests) < 0.4


@pytest.mark.ranks(2)
@torch.no_grad()
def test_cached_activations_stay_until_the_caller_uses_them():
    model = EvenAndOdd(dim=240)
    reference = copy.deepcopy(model)
    check_requests(model, ["cfg_parallel"], [request(0)] * 2, reference)
    with Traffic() as traffic:
        guided(model, 1, steps=4)
    guided(reference, 1, steps=4)
    assert 0 < sum(traffic.received) / 4 < reference.residual_odd.nbytes / 2
    assert (model.calls, model.is_even) == (reference.calls, reference.is_even)
    assert model.errors == pytest.approx(reference.errors, abs=1e-5)
    assert_same(model.residual_even + 0, reference.residual_even)
    assert_same(copy.deepcopy(undo(model)).residual_odd, reference.residual_odd)
    assert type(model.inputs) is list and "__getattribute__" not in vars(EvenAndOdd)


class InPlace(Denoiser):
    def reset(self):
        self.calls, self.averages = 0, [torch.zeros(1, 8, 24) for _ in range(2)]

    def run(self, x, condition):
        self.calls += 1
        return self.averages[self.calls % 2].lerp_(super().run(x, condition), 0.5).clone()


@pytest.mark.ranks(2)
def test_tensors_that_one_branch_modifies_in_place():
    assert check_requests(InPlace(), ["cfg_parallel"], [request(0), request(1, branches=1), request(2)]) < 0.7
    check_requests(InPlace(), ["cfg_parallel"], [request(0), request(1, branches=3)])  # they trade tensors


class Broadcast(nn.Module):
    """All but every ``period``-th call reuse the output of ``inner``, whichever branch has made it."""

    def __init__(self, inner, period):
        super().__init__()
        self.inner, self.period, self.calls, self.cache = inner, period, 0, None

    def forward(self, x):
        if self.calls % self.period == 0:
            self.cache = self.inner(x)
        self.calls += 1
        return self.cache


@pytest.mark.ranks(2)
@pytest.mark.parametrize("period", [2, 3])
def test_a_branch_that_reads_what_the_other_makes_in_the_same_block(period):
    model = Denoiser()
    for block in model.blocks:
        block.attention = Broadcast(block.attention, period).eval()
    assert check_requests(model, ["cfg_parallel"], [request(0, steps=9), request(1, steps=3)]) < 0.65


class Chained(Denoiser):
    """Each call starts from how the one before it has ended, which ``keep`` stores."""

    def __init__(self, keep):
        self.keep = keep
        super().__init__()

    def reset(self):
        self.last, self.log, self.table, self.total = 0.0, [], {"last": 0.0}, torch.zeros(())
        self.pair = ([0.0],)

    def run(self, x, condition):
        earlier = self.last + sum(self.log) + vars(self)["table"]["last"] + self.total + self.pair[0][0]
        out = super().run(x + earlier, condition)
        self.keep(self, 0.1 * out.mean().tanh())
        return out


KEEPERS = {
    "model.last": lambda model, value: setattr(model, "last", value),
    "model.log": lambda model, value: model.log.append(value.item()),
    "model.table['last']": lambda model, value: model.table.update(last=value),
    "model.total": lambda model, value: model.total.add_(value),
    "model.pair[0][0]": lambda model, value: model.pair[0].__setitem__(0, value),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", KEEPERS)
def test_a_branch_that_depends_on_the_other_is_made_by_all(name):
    model = Chained(KEEPERS[name])
    assert check_requests(model, ["cfg_parallel"], [request(0, steps=8), request(1)]) == 1
    assert name in reasons(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["model.last", "model.log", "model.pair[0][0]"])
def test_state_that_appears_after_the_calls_were_spread(name):
    def switch_on(model):
        model.keep = KEEPERS[name]
        return request(1)(model)

    model = Chained(lambda *_: None)
    check_requests(model, ["cfg_parallel"], [request(0), switch_on])
    assert "a round was made again" in reasons(model)


@pytest.mark.ranks(2)
def test_the_caller_sees_a_change_between_the_calls():
    def call(model, latents, prompt, *_):
        return model(latents, prompt * model.calls)

    model = EvenAndOdd()
    check_requests(model, ["cfg_parallel"], [request(0, steps=2), request(1, call=call)])
    assert "before it makes the next one" in reasons(model)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_caller_that_has_read_a_stale_value_is_told():
    class Late(EvenAndOdd):
        level = 1.0

        def run(self, x, condition):
            if self.calls == 6:
                self.level = 2.0
            return super().run(x, condition)

    run = request(0, call=lambda model, latents, prompt, *_: model(latents, prompt * model.level))
    reference = Late()
    model = apply_passes(copy.deepcopy(reference), ["cfg_parallel"])
    with pytest.raises(RuntimeError, match=r"the caller has used model\.level before"):
        run(model)
    assert_same(run(model), run(reference))


class Holder:
    pass


LEVEL = 1.0


class Surprising(Denoiser):
    """It leaves no trace until a call gets a ``change`` to make."""

    def __init__(self):
        super().__init__()
        self.holder, self.table, self.total, self.names = Holder(), {"level": 1.0}, torch.ones(()), {"a"}
        self.holder.level = 1.0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, latents, prompt):
        if prompt.sum() == 0:
            self.change(self)
        return super().forward(latents, prompt)


def raise_the_level(_):
    global LEVEL
    LEVEL += 1


SURPRISES = {
    "model.level": (lambda m: setattr(m, "level", 2.0), lambda m: getattr(m, "level", 1.0)),
    "model.head.level": (lambda m: setattr(m.head, "level", 2.0), lambda m: getattr(m.head, "level", 1.0)),
    "model.holder.level": (lambda m: setattr(m.holder, "level", 2.0), lambda m: m.holder.level),
    "model.table['level']": (lambda m: m.table.update(level=2.0), lambda m: m.table["level"]),
    "model.total": (lambda m: m.total.fill_(2), lambda m: m.total.item()),
    "model.names": (lambda m: m.names.add("b"), lambda m: len(m.names)),
    "model.scale": (lambda m: setattr(m, "scale", torch.tensor(2.0)), lambda m: m.scale.item()),
    "LEVEL": (raise_the_level, lambda _: LEVEL),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SURPRISES)
@torch.no_grad()
def test_the_caller_reads_what_no_call_had_changed_before(name):
    change, read = SURPRISES[name]

    def run(read):
        def call(model, latents, prompt, step, branch):
            return model(latents, prompt * (0 if (step, branch) == (2, 0) else read(model)))

        return request(0, steps=4, call=call)

    model = Surprising()
    model.change = change
    if name != "LEVEL":  # a change that the caller does not look at is no error
        check_requests(copy.deepcopy(model), ["cfg_parallel"], [run(lambda _: 1.0)])
    apply_passes(model, ["cfg_parallel"])
    with pytest.raises(RuntimeError, match=f"the caller has used .*{re.escape(name)} before"):
        run(read)(model)
    assert "__getattribute__" not in vars(Holder)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_the_caller_has_its_own_name_for_a_container():
    def run(model):
        inputs = model.inputs

        def call(model, latents, prompt, step, branch):
            return model(latents, prompt + (inputs[0].mean() if branch else 0))

        return request(1, call=call)(model)

    model = EvenAndOdd()
    check_requests(model, ["cfg_parallel"], [run])
    assert "model.inputs, to which the caller has a reference" in reasons(model)

    model = EvenAndOdd()
    check_requests(model, ["cfg_parallel"], [request(0)] * 2)
    with pytest.raises(RuntimeError, match=r"the caller has used model\.inputs"):
        run(model)
    assert_same(run(model), run(undo(copy.deepcopy(model))))


@pytest.mark.ranks(2)
@torch.no_grad()
def test_one_rank_alone_looks_between_the_calls():
    def call(model, latents, prompt, *_):
        if rank() == 0:
            assert model.calls >= 0
        return model(latents, prompt)

    model = apply_passes(EvenAndOdd(), ["cfg_parallel"])
    with pytest.raises(RuntimeError, match="only some ranks have used"):
        request(0, call=call)(model)
    assert_same(request(1)(model), request(1)(undo(copy.deepcopy(model))))


@pytest.mark.ranks(2)
def test_a_hook_that_records_on_one_rank():
    model, seen = Denoiser(), []
    reference = copy.deepcopy(model)
    if rank() == 0:
        model.head.register_forward_hook(lambda *_: seen.append(len(seen)))
    check_requests(model, ["cfg_parallel"], [request(0)], reference)
    assert len(seen) == 10 * (rank() == 0) and "not alike on all ranks" in reasons(model)


class Reducing(Denoiser):
    op = None

    def run(self, x, condition):
        scale = condition.abs().mean()
        if self.op:
            dist.all_reduce(scale, getattr(dist.ReduceOp, self.op))
        return super().run(x * scale, condition)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["MAX", "SUM"])
def test_the_models_own_collectives_do_not_mix_the_branches(op):
    model = Reducing()
    model.op = op
    share = check_requests(model, ["cfg_parallel"], [request(0)] * 2)
    assert (share == 0.5) if op == "MAX" else ("a collective of its own" in reasons(model))


class Scripted(nn.Module):
    """Runs a ``script`` of reads and writes of its state. Each step names a branch, or both, and a period."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(3))
        self.eval().reset()

    def reset(self):
        self.calls, self.holder, self.table, self.row = 0, Holder(), {"a": 1}, [0, 0.5]

    def forward(self, latents, prompt):
        x, (step, branch) = latents + prompt, divmod(self.calls, 2)
        for index, block in enumerate(self.blocks):
            for where, who, period, action, *details in self.script:
                if where == index and who in (branch, None) and step % period == period - 1:
                    x = x + 0.1 * getattr(self, action)(x, *details)
            x = block(x)
        self.calls += 1
        return x

    def get(self, place, key):
        if place == "row":
            return self.row[key == "a"]
        return self.table.get(key, 0) if place == "table" else getattr(self.holder, key, 0)

    def put(self, place, key, value):
        if place == "holder":
            setattr(self.holder, key, value)
        else:
            getattr(self, place)[key == "a" if place == "row" else key] = value
        return 0

    def read(self, x, *slot):
        return self.get(*slot)

    def count(self, x, *slot):
        return self.put(*slot, self.get(*slot) + 1)

    def flag(self, x, *slot):
        return self.put(*slot, self.calls % 2 == 0)

    def number(self, x, *slot):
        return self.put(*slot, x.mean().item())

    def tensor(self, x, *slot):
        return self.put(*slot, x.sin())

    def in_place(self, x, *slot):
        return self.get(*slot).mul_(0.5).mean() if isinstance(self.get(*slot), torch.Tensor) else 0

    def resize(self, x, place, key):
        if place == "row":
            self.row.append(0) if key == "a" or len(self.row) == 2 else self.row.pop()
        else:
            (self.table if place == "table" else vars(self.holder)).pop(key, None)
        return 0

    def length(self, x, place, key):
        return len(vars(self.holder) if place == "holder" else getattr(self, place))


@pytest.mark.ranks(2)
def test_random_scripts_of_reads_and_writes(trial):
    actions = ["read", "read", "count", "flag", "number", "tensor", "in_place", "resize", "length"]
    choices = range(3), [0, 1, None], [1, 1, 2, 3], actions, ["holder", "table", "row"], "ab"
    for seed in range(192 + trial * 8, 200 + trial * 8):
        chance = random.Random(seed)
        script = [tuple(map(chance.choice, choices)) for _ in range(chance.randint(2, 9))]
        check_requests(Scripted(script), ["cfg_parallel"], [request(0, steps=7), request(1, steps=4)])


class Listed(Denoiser):
    """As the original Wan model: a list of samples of any lengths in, and a list out."""

    def forward(self, samples, t, context, seq_len):
        tokens = [self.stem(x.flatten(1).T) for x in samples]
        x = torch.stack([F.pad(each, (0, 0, 0, seq_len - len(each))) for each in tokens])
        condition = torch.stack([self.stem(prompt).mean(0) for prompt in context]) * t[:, None]
        out = self.head(self.run(x, condition))
        return [each[: x[0].numel()].T.reshape(x.shape) for each, x in zip(out, samples)]


def sample_with_lists(model):
    torch.manual_seed(0)
    latent, prompts = torch.randn(5, 2, 4), [torch.randn(3, 5), torch.randn(2, 5)]
    for step in range(4):
        t = torch.tensor([step + 1.0])
        first, second = (model([latent], t=t, context=[prompt], seq_len=9)[0] for prompt in prompts)
        latent = latent - 0.1 * (3 * first - 2 * second)
    return latent


@pytest.mark.ranks(2, 4)
def test_branches_that_come_as_lists(world_size):
    passes = ["cfg_parallel", "ulysses"][: world_size // 2]
    assert check_requests(Listed(), passes, [sample_with_lists] * 2, strict=True) < 1.3 / world_size


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["data_parallel", "cfg_parallel", "ulysses"])
def test_several_samples_in_a_list(name):
    model, samples = Listed(), [torch.randn(5, 2, 4), torch.randn(5, 3, 3)]
    options = {
        "t": torch.tensor([1.0, 2.0]),
        "context": [torch.randn(3, 5), torch.randn(2, 5)],
        "seq_len": 10,
    }
    reference = copy.deepcopy(model)
    apply_passes(model, [name])
    (_, mine), (_, everything) = (counted(each, samples, **options) for each in (model, reference))
    assert mine < 0.6 * everything and not report(model).passes[0].unshared
    for each in model, reference:
        each.outs = each(samples, **options)
        sum(out.square().sum() for out in each.outs).backward()
    for actual, expected in zip(model.outs, reference.outs):
        assert_same(actual, expected)
    for actual, expected in zip(model.parameters(), reference.parameters()):
        assert_same(actual.grad, expected.grad, 2e-3, floor=0.1)
