"""How many consistency checks a call makes, and the connections between hosts that carry them."""

import copy
import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, inferred, rank
from stacks import Stack
from torch import nn

import surgery
from examples import compare, example
from surgery import apply_passes, undo
from surgery.comm import world
from surgery.comm.group import Group
from surgery.comm.host import HostGroup, gather_numbers, gather_text
from surgery.comm.objects import Form
from surgery.comm.session import Session


@contextmanager
def counting_checks():
    """Gives the ranks of each check that sends a message."""
    checks, real = [], Session.begin

    def begin(session, call):
        checks.append(session.ranks)
        return real(session, call)

    with mock.patch.object(Session, "begin", begin):
        yield checks


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "passes",
    [
        "tensor_parallel+ulysses+shard_weights",
        "data_parallel+tensor_parallel+shard_weights",
        "ulysses+data_parallel",
        "pipeline_parallel+tensor_parallel",
        "ulysses+pipeline_parallel",
        "vae_fast+vae_tile",
        "vae_tile+patch_conv3d",
    ],
)
def test_a_call_makes_one_check_over_all_axes(passes):
    names = passes.split("+")
    model, reference, x = example("vae_tile" if "vae_tile" in names else "ulysses")
    attributes = [set(vars(module)) for module in model.modules()]
    mesh = {"tile": 2, "width": 2} if "vae_tile" in names else None
    names = [(name, {"microbatches": 2}) if name == "pipeline_parallel" else name for name in names]
    apply_passes(model, names, mesh=mesh)
    for backward in False, True:
        with counting_checks() as checks:
            if mesh:
                assert_same(inferred(model.decode, x), inferred(reference.decode, x))
            else:
                compare(model, reference, x, backward)
        assert checks == [(0, 1, 2, 3)]
    assert [set(vars(module)) for module in undo(model).modules()] == attributes


@pytest.mark.ranks(4)
def test_the_one_check_finds_a_difference_and_joins_the_rng_along_any_axis():
    model, reference, x = example("ulysses")
    for module in model, reference:
        module.blocks[0].register_forward_hook(lambda _, __, out: out + torch.rand(out.shape))
    mesh = {"data": 2, "ulysses": 2}
    model = copy.deepcopy(apply_passes(apply_passes(model, ["ulysses"], mesh=mesh), ["data_parallel"]))
    with pytest.raises(RuntimeError, match=r"(?s)ranks 0, 1, 2: .*\[2, 7, 5\].*rank 3: .*\[2, 6, 5\]"):
        model(x[:, : 6 if rank() == 3 else 7])
    torch.manual_seed(0)
    expected = inferred(reference, x)
    own = torch.manual_seed(rank()).get_state()
    with counting_checks() as checks:
        assert_same(inferred(model, x), expected)
    assert len(checks) == 1
    assert torch.get_rng_state().equal(own) == (rank() > 0)


@pytest.mark.ranks(4)
def test_a_method_is_checked_only_along_the_axes_that_it_uses():
    model, reference, x = example("vae_tile")
    apply_passes(model, ["patch_conv3d", "vae_tile"], mesh={"tile": 2, "width": 2})
    if rank() < 2:
        with counting_checks() as checks:
            compare(model.decoder, reference.decoder, x)
        assert checks == [(0, 1)]


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack(2)

    def forward(self, latents, prompt):
        return self.stack(latents + prompt)


@pytest.mark.ranks(4)
def test_each_branch_of_guidance_makes_at_most_one_check():
    model, prompts = Prompted().eval(), torch.randn(2, 1, 1, 5).unbind()
    reference = copy.deepcopy(model)
    apply_passes(model, ["cfg_parallel", "ulysses"])
    for _ in range(2):
        with torch.inference_mode(), counting_checks() as checks:
            latents = torch.randn(1, 8, 5)
            first, second = (model(latents, prompt) for prompt in prompts)
            assert_same(first - second, reference(latents, prompts[0]) - reference(latents, prompts[1]))
    assert checks == [(0, 1, 2, 3)] + [(2, 3)] * (rank() > 1)


@pytest.mark.ranks(2)
def test_a_branch_that_writes_to_an_inference_tensor_raises():
    model, prompts = apply_passes(Prompted().eval(), ["cfg_parallel"]), torch.randn(2, 1, 1, 5).unbind()

    @torch.inference_mode()
    def step():
        latents = torch.randn(1, 8, 5)
        return sum([model(latents, prompt.clone()) for prompt in prompts])

    step()
    with (
        mock.patch.object(Prompted, "forward", lambda self, x, prompt: self.stack(x + prompt.mul_(2))),
        pytest.raises(RuntimeError, match="changed the model, its arguments"),
    ):
        step()


@pytest.mark.ranks(2)
@torch.no_grad()
def test_calls_that_come_alone_are_watched_once_under_guidance():
    model, prompt = apply_passes(Prompted().eval(), ["cfg_parallel"]), torch.randn(1, 1, 5)
    inputs = torch.randn(2, 1, 8, 5).unbind()
    model(inputs[0], prompt)
    with mock.patch.object(HostGroup, "handshake", autospec=True, side_effect=HostGroup.handshake) as spy:
        model(inputs[1], prompt)
    assert spy.call_count == 1


@pytest.mark.ranks(3)
def test_only_the_rank_that_stays_away_is_named():
    group = Group.world()
    gather_text("", group)
    surgery.init(timeout=1)
    if rank() != 1:
        with pytest.raises(RuntimeError, match=f"rank {rank()} gave up on rank 1 in a handshake"):
            gather_text("", group)
    else:
        with pytest.raises(RuntimeError, match="gave up on rank 2 in making a process group"):
            HostGroup.of((1, 2))


@pytest.mark.ranks(2)
def test_ranks_that_are_out_of_step_stay_refused():
    group = Group.world()
    assert gather_numbers([7] * rank(), group) == [[], [7]]
    with pytest.raises(RuntimeError, match=r"(?s)out of step.*rank 0: numbers.*rank 1: text"):
        gather_text("x" * 100, group) if rank() else gather_numbers([1], group)
    with pytest.raises(RuntimeError, match="out of step"):
        gather_text("", group)


@pytest.mark.ranks(2)
def test_hosts_that_cannot_connect_name_the_setting():
    def refuse(*_):
        dist.barrier()
        raise RuntimeError("Gloo connectFullMesh failed")

    with (
        mock.patch.object(dist, "ProcessGroupGloo", refuse),
        pytest.raises(RuntimeError, match=r"GLOO_SOCKET_IFNAME.*connectFullMesh"),
    ):
        apply_passes(nn.Conv3d(1, 1, 1), ["patch_conv3d"])


@pytest.mark.ranks(2)
def test_a_new_thread_is_not_asked_for_the_ranks_device():
    """Against a stand-in for ``torch.cuda`` whose current device is the first, as in a new thread."""
    group, mine = Group.world(), torch.device("cuda", 1 + rank())
    vars(group)["backends"] = {"cuda": "nccl"}
    form = Form((), (), torch.float32, "cuda")
    with mock.patch.object(torch.cuda, "current_device", lambda: 0):
        world.settings().note_devices([mine])
        assert group.wire_device(torch.device("cpu")) == form.device == mine
        world.settings().device = torch.device("cuda", 5)
        assert group.wire_device(torch.device("cpu")) == form.device == torch.device("cuda", 5)


@pytest.mark.ranks(3)
def test_some_ranks_make_a_group_in_a_job_that_is_bound_to_a_device():
    """torch splits such a group off the default one, and NCCL would wait for the ranks outside it."""
    bound = dist.group.WORLD.bound_device_id = torch.device("cuda", rank())
    job = surgery.Topology(ulysses=2, separate_vae=True)
    with mock.patch.object(dist.distributed_c10d, "_get_split_source", side_effect=AssertionError):
        if rank() < 2:
            for group in Group.from_partition([(0, 1)]).handle, job.group("ulysses"):
                assert (group.size(), group.bound_device_id) == (2, bound)
    assert dist.group.WORLD.bound_device_id == bound


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shared", [False, True])
def test_ranks_that_each_see_one_device_get_gloo_only_if_they_share_it(shared, tmp_path):
    """Against a stand-in for ``torch.cuda``."""
    me = rank()
    dist.barrier()
    world.leave()
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, set_device=lambda _: None)
    with (
        mock.patch.object(torch, "get_device_module", lambda _: cuda),
        mock.patch.object(torch.cuda, "is_available", cuda.is_available),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=str(0 if shared else me)),
        mock.patch.object(dist, "init_process_group") as join,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        surgery.init(init_method=f"file://{tmp_path}/store", device="cuda")
    assert join.call_args.args[0] == ("gloo" if shared else "cpu:gloo,cuda:nccl")
    assert any("share a device" in str(warning.message) for warning in caught) == (shared and me == 0)
    dist.init_process_group("gloo", *join.call_args.args[1:], **join.call_args.kwargs)
    assert gather_numbers([me], Group.world()) == [[0], [1]]
