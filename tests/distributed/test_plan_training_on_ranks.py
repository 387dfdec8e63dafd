"""Plans of training steps and of pipelines against what real ranks do, measured by other means."""

import copy
import random
import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from plan_models import Transformer
from standin import hccl
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

import surgery

aten = torch.ops.aten
ADAMW = partial(torch.optim.AdamW, foreach=False)
PIPELINE = ("pipeline_parallel", {"microbatches": 4})
LOCAL = ("data_parallel", {"batch": "local"})
CHUNKS = ("chunk_tokens", {"tokens": 8})
PEAK_TOLERANCE = 0.05


@pytest.fixture
def rank_context():
    """A plan counts the messages of an accelerator's backend, and gloo has shortcuts of its own."""
    return hccl.job


class Measurement(TorchDispatchMode):
    """The arithmetic of this rank's kernels, and the most bytes that its tensors took at once."""

    def __init__(self):
        super().__init__()
        self.flops = self.peak = 0
        self.storages = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if not func.is_view and (tensors := [x for x in tree_leaves(out) if getattr(x, "is_cpu", False)]):
            self.flops += flops_of(func, args, kwargs or {}, out)
            self.watch(tensors)
        return out

    def watch(self, tensors):
        self.storages.update({id(x.untyped_storage()): x.untyped_storage() for x in tensors})
        self.peak = max(self.peak, sum(map(torch.UntypedStorage.nbytes, self.storages.values())))


def flops_of(func, args, kwargs, out):
    """By torch's formulas, which count a causal square whole."""
    if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
        formula, operands, is_causal = sdpa_flop_count, args[:3], args[4:] == (True,)
    elif func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        formula, operands, is_causal = sdpa_backward_flop_count, args[:4], args[7]
    else:
        formula = flop_registry.get(func.overloadpacket)
        return formula(*args, **kwargs, out_val=out) if formula else 0
    total = formula(*((*args[0].shape[:2], *x.shape[2:]) for x in operands))
    return total * (args[0].size(2) + 1) // (2 * args[0].size(2)) if is_causal else total


def counting_messages(counts):
    """At the backend, by the sizes that a ring would send."""
    sizes = {
        "allreduce": lambda group, xs, _: [-(-xs[0].nbytes // group.size())] * 2 * (group.size() - 1),
        "broadcast": lambda group, xs, options: [xs[0].nbytes] * (options.rootRank == group.rank()),
        "all_gather_single": lambda group, _, x, __: [x.nbytes] * (group.size() - 1),
        "reduce_scatter_single": lambda group, x, *_: [x.nbytes] * (group.size() - 1),
        "all_to_all_single": lambda group, _, x, __, outgoing, ___: [
            n * x.element_size() for rank, n in enumerate(outgoing) if n and rank != group.rank()
        ],
        "send": lambda _, xs, *__: [xs[0].nbytes],
        "recv": lambda *_: [],
    }

    def spy(real, sizes_of):
        def method(*args):
            sent = sizes_of(*args)
            counts.update(collectives=1, messages_sent=len(sent), bytes_sent=sum(sent))
            with _disable_current_modes():  # gloo's own buffers don't count
                return real(*args)

        return method

    stack, methods = ExitStack(), dict(vars(hccl._ProcessGroup))
    for name, real in methods.items():
        if sizes_of := sizes.get(getattr(real, "__name__", None)):
            stack.enter_context(mock.patch.object(hccl._ProcessGroup, name, spy(real, sizes_of)))
    return stack


def shards(tensors):
    for x in tensors:
        while hasattr(x, "to_local"):
            x = x.to_local()
        if x is not None:
            yield x


def nbytes(tensors):
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in shards(tensors)})


def measure(model, inputs, target, loss_fn, train, schedule, autocast):
    """The second step, or the first call of inference."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, counts, measured = train and train(weights), Counter(), Measurement()

    def step():
        x, y = copy.deepcopy((inputs, target))
        measured.watch(part for part in tree_leaves((x, y)) if torch.is_tensor(part))
        with measured, torch.set_grad_enabled(bool(train)):
            with torch.autocast("cpu", enabled=autocast):
                if schedule:
                    surgery.pipeline_step(model, x, y, loss_fn, schedule=schedule)
                else:
                    loss = loss_fn(model(**x) if isinstance(x, dict) else model(x), y)
            if train and not schedule:
                loss.backward()
            if train:
                optimizer.step()

    if train:
        with counting_messages(Counter()):
            step()
        model.zero_grad()
    measured.flops = measured.peak = 0
    measured.watch(shards([*model.parameters(), *model.buffers()]))
    with counting_messages(counts):
        step()
    state = tree_leaves(list(optimizer.state.values())) if train else []
    return {
        "flops": measured.flops,
        "weight_bytes": nbytes([*model.parameters(), *model.buffers()]),
        "gradient_bytes": nbytes(weight.grad for weight in weights),
        "optimizer_bytes": nbytes(state),
        "peak_bytes": measured.peak,
        **counts,
    }


def check(model, passes, inputs, target, loss_fn, *, train=ADAMW, schedule=None, mesh=None, autocast=False):
    step = {"train": train, "target": target, "loss_fn": loss_fn, "schedule": schedule} if train else {}
    with torch.autocast("cpu", enabled=autocast):
        ranks = [dist.get_rank()]
        forecast = surgery.plan(model, passes, inputs, dist.get_world_size(), mesh=mesh, ranks=ranks, **step)
    (planned,) = (cost for cost in forecast.ranks if cost.rank == dist.get_rank())
    surgery.apply_passes(model, passes, mesh=mesh)
    measured = measure(model, inputs, target, loss_fn, train, schedule, autocast)
    peak = measured.pop("peak_bytes")
    assert {name: getattr(planned, name) for name in measured} == measured
    assert planned.peak_bytes - planned.workspace_bytes == pytest.approx(peak, rel=PEAK_TOLERANCE)
    return planned


def llama(checkpointing=None):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 96, "vocab_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model


def check_llama(passes, checkpointing=None, **options):
    ids = torch.randint(256, (4, 48))
    inputs = {"input_ids": ids, "labels": ids}
    return check(llama(checkpointing), passes, inputs, None, lambda output, _: output.loss, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("passes", "checkpointing"),
    [
        (["ulysses"], "reentrant"),
        (["tensor_parallel"], "non-reentrant"),
        (["ring", "shard_weights"], None),
        ([LOCAL, ("reduce_gradients", {"bucket_mb": 0.05, "dtype": "bfloat16"})], None),
        ([LOCAL, "shard_weights"], "reentrant"),
        (["ulysses", CHUNKS], None),
    ],
    ids=str,
)
def test_a_llama(passes, checkpointing):
    check_llama(passes, checkpointing)


@pytest.mark.ranks(4)
def test_a_llama_on_two_axes_in_mixed_precision():
    check_llama(["data_parallel", "tensor_parallel"], mesh={"data": 2, "tensor": 2}, autocast=True)


class Residual(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.inner = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv3d(8, 8, 3, padding=1))

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.recomputes else self.inner(x))


def convolutional(recomputes=False):
    blocks = Residual(recomputes), Residual(recomputes)
    return nn.Sequential(
        nn.Conv3d(2, 8, 3, stride=2, padding=1), *blocks, nn.ConvTranspose3d(8, 2, 2, stride=2)
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("passes", "recomputes"),
    [(["patch_conv3d", "shard_weights"], True), (["data_parallel"], False)],
    ids=str,
)
def test_a_convolutional_model(passes, recomputes):
    x, momentum = torch.randn(2, 2, 8, 16, 38), partial(torch.optim.SGD, momentum=0.9)
    check(convolutional(recomputes), passes, x, x.clone(), F.mse_loss, train=momentum)


def next_token(output, labels):
    return F.cross_entropy(output.logits.transpose(1, 2), labels)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", [None, "1f1b"])
def test_a_llama_in_stages(schedule):
    ids = torch.randint(256, (4, 48))
    check(
        llama("non-reentrant" if schedule else None),
        [PIPELINE],
        ids,
        ids.clone(),
        next_token,
        schedule=schedule,
    )


@pytest.mark.ranks(3)
def test_inference_in_stages():
    check(Transformer(), [PIPELINE], torch.randn(6, 32, 48), None, lambda *_: None, train=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("others", "axis"),
    [(["tensor_parallel"], "tensor"), ([LOCAL, "shard_weights"], "data")],
    ids=["tensor", "data"],
)
def test_stages_beside_another_axis(others, axis):
    ids, mesh = torch.randint(256, (4, 48)), {"pipeline": 2, axis: 2}
    passes = [("pipeline_parallel", {"microbatches": 2}), *others]
    check(llama(), passes, ids, ids.clone(), next_token, schedule="1f1b", mesh=mesh)


@pytest.mark.ranks(3)
def test_random_steps(trial):
    draw = random.Random(trial)
    model = Transformer(dim=24, heads=3, depth=draw.randint(3, 4))
    for weight in draw.sample(list(model.parameters()), draw.randint(0, 8)):
        weight.requires_grad_(False)
    stages = [("pipeline_parallel", {"microbatches": draw.randint(1, 3)})]
    passes = draw.choice([["ulysses"], ["ring", "shard_weights"], ["data_parallel"], stages])
    x = torch.randn(draw.randint(3, 5), draw.randint(20, 40), 24)
    schedule = draw.choice([None, "gpipe", "1f1b"]) if passes is stages else None
    check(model, passes, x, x.clone(), F.mse_loss, schedule=schedule, autocast=draw.random() < 0.3)
