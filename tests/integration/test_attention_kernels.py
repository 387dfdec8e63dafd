"""Stand-ins for other libraries' attention kernels, behind the dispatchers of diffusers and transformers."""

import copy
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from diffusers.models import attention_dispatch as dispatch
from helpers import assert_same, check_passes, inferred
from standin.kernels import installed, launches
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import npu_flash_attention

from surgery import apply_passes, report, undo

WITH_GRADIENTS = ["flash", "flash_varlen", "_flash_varlen_3", "xformers", "_native_npu"]
BACKENDS = [*WITH_GRADIENTS, "_flash_3", "sage", "sage_varlen", "_sage_qk_int8_pv_fp16_triton", "flash_hub"]
WITH_MASKS = ["flash_varlen", "_flash_varlen_3", "sage_varlen", "xformers", "_native_npu"]


@contextmanager
def libraries():
    """Both dispatchers are as if they had found the kernels, and a device for them, on import."""
    with installed(), ExitStack() as stack:
        two, three, sage, npu = map(
            import_module, ["flash_attn", "flash_attn_interface", "sageattention", "torch_npu"]
        )
        found = {
            name: x
            for module in (two, sage)
            for name, x in vars(module).items()
            if name in vars(dispatch) and callable(x)
        }
        found |= {
            "flash_attn_3_func": three.flash_attn_func,
            "flash_attn_3_varlen_func": three.flash_attn_varlen_func,
        }
        found |= {"xops": import_module("xformers.ops"), "npu_fusion_attention": npu.npu_fusion_attention}
        found |= {
            f"_CAN_USE_{name}": True
            for name in ("FLASH_ATTN", "FLASH_ATTN_3", "SAGE_ATTN", "NPU_ATTN", "XFORMERS_ATTN")
        }
        hub, registry = dispatch._HUB_KERNELS_REGISTRY["flash_hub"], dispatch._AttentionBackendRegistry
        for patch in [
            mock.patch.multiple(dispatch, **found),
            mock.patch.object(registry, "_active_backend", registry._active_backend),
            mock.patch.multiple(
                hub, kernel_fn=unknown_kernel, wrapped_forward_fn=print, wrapped_backward_fn=print
            ),
            mock.patch.multiple(
                flash_utils, _loaded_implementation=None, is_flash_attn_2_available=lambda: True
            ),
            mock.patch.object(
                npu_flash_attention, "npu_fusion_attention", npu.npu_fusion_attention, create=True
            ),
        ]:
            stack.enter_context(patch)
        if "cpu" not in (operator := dispatch._wrapped_flash_attn_3)._backend_fns:
            operator.register_kernel("cpu")(operator._init_fn)
        yield


@pytest.fixture
def rank_context():
    return libraries


def unknown_kernel(q, k, v, **_):
    return import_module("standin.kernels").launch(q, k, v)[0]


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=4,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    return (
        model.eval(),
        torch.randn(2, 11, 4),
        {
            "encoder_hidden_states": torch.randn(2, 5, 8),
            "pooled_projections": torch.randn(2, 8),
            "timestep": torch.rand(2),
            "img_ids": torch.randn(11, 3),
            "txt_ids": torch.randn(5, 3),
        },
    )


def seen(model, *inputs, **kwargs):
    launches.clear()
    return inferred(model, *inputs, **kwargs), list(launches)


def compare(model, passes, *inputs, backward=True, **kwargs):
    """Strictly. It gives each launch of a kernel on this rank, paired with that on one device."""
    expected, whole = seen(model, *inputs, **kwargs)
    if backward:
        check_passes(model, passes, *inputs, kwargs=kwargs)
    else:
        apply_passes(model, passes, strict=True)
    actual, own = seen(model, *inputs, **kwargs)
    assert_same(actual, expected)
    assert whole and not report(model).gathers
    undo(model)
    return list(zip(own, whole, strict=True))


def has_half_the_heads(pairs):
    return all(own == whole._replace(heads=whole.heads // 2) for own, whole in pairs)


@pytest.mark.ranks(2)
def test_each_backend_of_diffusers_on_joined_text_and_image_tokens():
    model, x, kwargs = flux()
    native = inferred(model, x, **kwargs)
    for backend in BACKENDS:
        model.set_attention_backend(backend)
        assert_same(inferred(model, x, **kwargs), native)
        assert has_half_the_heads(
            compare(model, "ulysses", x, backward=backend in WITH_GRADIENTS, **kwargs)
        ), backend


@pytest.mark.ranks(2)
def test_masks_in_diffusers():
    model, x, kwargs = flux()
    kwargs["joint_attention_kwargs"] = {"attention_mask": torch.arange(16) < torch.tensor([16, 9])[:, None]}
    for backend in WITH_MASKS:
        with dispatch.attention_backend(backend):
            assert has_half_the_heads(compare(model, "ulysses", x, backward=False, **kwargs)), backend
            pairs = compare(model, "data_parallel", x, backward=False, **kwargs)
            assert {(own.batch, own.heads) for own, _ in pairs} == {(2, 2) if "sage" in backend else (1, 4)}


@pytest.mark.ranks(3)
def test_a_rank_with_no_sample_gives_xformers_an_aligned_bias():
    model, x, kwargs = flux()
    kwargs["joint_attention_kwargs"] = {"attention_mask": torch.arange(15) < torch.tensor([15, 9])[:, None]}
    with dispatch.attention_backend("xformers"):
        compare(model, "data_parallel", x[:, 1:], backward=False, **kwargs | {"img_ids": torch.randn(10, 3)})


@pytest.mark.ranks(2)
def test_a_backend_that_is_chosen_after_the_passes_with_cross_attention():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=8, freq_dim=8,
        ffn_dim=16, num_layers=1, rope_max_seq_len=16,
    ).eval()  # fmt: skip
    inputs = torch.randn(2, 4, 2, 4, 6), torch.tensor([3, 7]), torch.randn(2, 5, 8)
    expected = inferred(model, *inputs)
    for passes, shapes in {
        "ulysses": [(2, 12, 12, 1), (2, 6, 5, 2)],
        "tensor_parallel": [(2, 12, 12, 1), (2, 12, 5, 1)],
        "cfg_parallel": [(1, 12, 12, 2), (1, 12, 5, 2)],
    }.items():
        apply_passes(undo(model), passes, strict=True)
        for backend in "flash", "_flash_3", "flash_varlen":
            with dispatch.attention_backend(backend):
                actual, own = seen(model, *inputs)
            assert_same(actual, expected)
            for launch, (batch, queries, keys, heads) in zip(own, shapes, strict=True):
                packed = batch if "varlen" in backend else 1
                assert launch == (batch, queries * packed, keys * packed, heads), (passes, backend)


@pytest.mark.ranks(2)
def test_the_older_xformers_processor_in_a_sharded_vae():
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2).decoder
    processors = import_module("diffusers.models.attention_processor")
    model.mid_block.attentions[0].set_processor(processors.XFormersAttnProcessor())
    with mock.patch.object(processors, "xformers", import_module("xformers")):
        ((own, whole),) = compare(model, "patch_conv3d", torch.randn(1, 4, 4, 6))
    assert own == whole._replace(queries=12)


def llama(implementation):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, pad_token_id=0,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    model.config._attn_implementation = implementation  # the setter would ask for a GPU
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3", "npu"])
def test_padding_and_packing_in_transformers(implementation):
    model = llama("flash_attention_2" if implementation == "npu" else implementation)
    tokens, positions = torch.randint(1, 50, (2, 11)), torch.cat([torch.arange(4), torch.arange(7)])[None]
    padded = {"attention_mask": (torch.arange(11) >= torch.tensor([0, 7])[:, None]).long()}
    starts = torch.tensor([0, 4, 11], dtype=torch.int32)
    lengths = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 7, "max_length_k": 7}
    with mock.patch.object(flash_utils, "is_torch_npu_available", lambda: implementation == "npu"):
        for ids, kwargs, sequences in [
            (tokens, {}, 2),
            (tokens, padded, 2),
            (tokens[:1], {"position_ids": positions}, 2),
            (tokens[:1], {"position_ids": positions, **lengths}, 2),
        ]:
            pairs = compare(model, "ulysses", ids, use_cache=False, **kwargs)
            assert has_half_the_heads(pairs) and pairs[0][0].batch == sequences
        assert has_half_the_heads(compare(model, "tensor_parallel", tokens, use_cache=False, **padded))
        # In a batch, transformers does not take these positions for packing.
        for kwargs in padded, {"position_ids": positions.repeat(2, 1)}:
            ((own, _),) = compare(model, "data_parallel", tokens, use_cache=False, **kwargs)
            assert (own.batch, own.heads) == (1, 4)


@pytest.mark.ranks(4)
def test_generating_from_padded_prompts():
    model, tokens = llama("flash_attention_2"), torch.randint(1, 50, (2, 11))
    options = {
        "attention_mask": (torch.arange(11) >= torch.tensor([0, 7])[:, None]).long(),
        "max_new_tokens": 3,
    }
    expected = model.generate(tokens, do_sample=False, **options)
    for passes in ["ulysses", "ring"], ["data_parallel", "ulysses"], ["tensor_parallel", "ulysses"]:
        launches.clear()
        assert apply_passes(undo(model), passes).generate(tokens, do_sample=False, **options).equal(expected)
        assert launches[0].batch * launches[0].heads == 2 and not report(model).gathers


@pytest.mark.ranks(2)
def test_compiled_blocks_and_kernels():
    model, x, kwargs = flux()
    expected = inferred(model, x, **kwargs)
    for backend in "flash", "_flash_3":
        torch.compiler.reset()
        model.set_attention_backend(backend)
        compiled = apply_passes(copy.deepcopy(model), "ulysses", strict=True)
        compiled.single_transformer_blocks[0].compile(backend="aot_eager")
        inferred(compiled, x, **kwargs)
        actual, own = seen(compiled, x, **kwargs)
        assert_same(actual, expected)
        assert [launch.heads for launch in own] == [2, 2]
    kernel, q = dispatch.flash_attn_3_func, torch.randn(1, 3, 2, 8)
    with mock.patch.dict(kernel.__globals__, _run=lambda tensors, _: tensors[0] * 2, locals=dict):
        assert torch.compile(kernel, backend="eager", fullgraph=True)(q, q, v=q).equal(q * 2)  # plain tensors
