"""Other libraries' step caches under ``cfg_parallel``, in a stock pipeline."""

from functools import partial

import diffusers
import pytest
import torch
from support.guidance import check_requests

from surgery import apply_passes, report, undo
from surgery.serving.patches import check_patches, patches_around

STEPS = 5


def pipeline():
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=96,
        num_layers=3,
        rope_max_seq_len=16,
    )
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, num_res_blocks=1)
    # cache-dit replaces the __call__ of the pipeline's class.
    kind = type("WanPipeline", (diffusers.WanPipeline,), {})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = kind(None, None, vae=vae, scheduler=scheduler, transformer=transformer.eval())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def request(pipe, seed, **options):
    generator = torch.Generator().manual_seed(seed)
    prompt, negative = torch.randn(2, 1, 3, 16, generator=generator)
    sizes = {"height": 64, "width": 96, "num_frames": 1, "num_inference_steps": STEPS}
    embeds = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe(**embeds, **sizes, generator=generator, output_type="latent", **options)[0]


def fail(pipe, step, *_):
    return {"": 1 / 0} if step == 2 else {}


def with_diffusers_cache(kind):
    pipe = pipeline()
    pipe.transformer.enable_cache(
        {
            "first_block": lambda: diffusers.FirstBlockCacheConfig(threshold=0.6),
            "magnitude": lambda: diffusers.MagCacheConfig(
                mag_ratios=[1.0] * STEPS, num_inference_steps=STEPS
            ),
            "taylor": lambda: diffusers.TaylorSeerCacheConfig(
                cache_interval=3,
                disable_cache_before_step=2,
                taylor_factors_dtype=torch.float32,
                cache_identifiers=["blocks.*attn."],
            ),
            "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
                spatial_attention_block_skip_range=2, current_timestep_callback=lambda: pipe.current_timestep
            ),
        }[kind]()
    )
    return pipe


def with_cache_dit(kind, pipe=None):
    cache_dit = pytest.importorskip("cache_dit")
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.6)
    calibrator = cache_dit.TaylorSeerCalibratorConfig() if kind == "cache_dit_taylor" else None
    cache_dit.enable_cache(pipe := pipe or pipeline(), cache_config=config, calibrator_config=calibrator)
    return pipe


def check_cache(kind, passes, world_size):
    build = with_cache_dit if kind.startswith("cache_dit") else with_diffusers_cache
    requests = [
        partial(request, seed=0),
        partial(request, seed=1, guidance_scale=1.0),
        partial(request, seed=2, callback_on_step_end=fail),
        partial(request, seed=3),
        partial(request, seed=4),
    ]
    pipe, reference = build(kind), build(kind)
    share = check_requests(pipe, {"transformer": passes}, requests, reference)
    assert share < 1.35 / world_size, str(report(pipe))
    assert not torch.allclose(request(reference, 4), request(pipeline(), 4)), "the cache should skip work"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "kind", ["first_block", "magnitude", "taylor", "broadcast", "cache_dit", "cache_dit_taylor"]
)
def test_each_branch_keeps_its_ranks(kind):
    check_cache(kind, ["cfg_parallel"], 2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["first_block", "broadcast", "cache_dit"])
def test_with_ulysses(kind):
    check_cache(kind, ["cfg_parallel", "ulysses"], 4)


@pytest.mark.ranks(2)
def test_a_cache_that_wraps_the_spread_model():
    def enable(pipe):
        return request(with_cache_dit("cache_dit", pipe), 1)

    requests = [partial(request, seed=0), enable, partial(request, seed=2)]
    assert check_requests(pipeline(), {"transformer": ["cfg_parallel"]}, requests, pipeline()) < 0.65


@pytest.mark.ranks(2)
def test_a_cache_whose_own_code_runs_between_the_calls_is_reported():
    cache_dit = pytest.importorskip("cache_dit")

    def enable(pipe):
        model, pattern = pipe.transformer, cache_dit.ForwardPattern.Pattern_2
        adapter = cache_dit.BlockAdapter(
            transformer=model, blocks=model.blocks, forward_pattern=pattern, has_separate_cfg=True
        )
        cache_dit.enable_cache(adapter, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1))
        return request(pipe, 1)

    pipe = pipeline()
    check_requests(pipe, {"transformer": ["cfg_parallel"]}, [partial(request, seed=0), enable], pipeline())
    assert "before it makes the next one" in str(report(pipe))


@pytest.mark.ranks(2)
def test_cache_dit_is_disabled_again():
    cache_dit = pytest.importorskip("cache_dit")

    def enable(pipe):
        return request(with_cache_dit("cache_dit", pipe), 1)

    def disable(pipe):
        cache_dit.disable_cache(pipe)
        return request(pipe, 2)

    pipe, requests = pipeline(), [enable, disable, enable, disable]
    assert check_requests(pipe, {"transformer": ["cfg_parallel"]}, requests, pipeline()) < 0.65
    assert "has replaced" not in str(report(pipe))


@pytest.mark.ranks(2)
def test_a_cache_that_takes_the_wrapper_with_it_is_reported():
    pipe, passes = pipeline(), {"transformer": ["cfg_parallel"]}
    pipe.transformer.enable_cache(diffusers.SeaCacheConfig())
    assert "has replaced" not in str(report(apply_passes(pipe, passes)))
    pipe.transformer.disable_cache()
    assert "has replaced WanTransformer3DModel.forward" in str(report(pipe))
    assert check_requests(undo(pipe), passes, [partial(request, seed=0)] * 2, pipeline()) < 0.65


@pytest.mark.ranks(2)
def test_auto_takes_an_example_for_a_cached_pipeline():
    pipe, reference = (with_cache_dit("cache_dit", pipeline()) for _ in range(2))
    passes = [("auto", {"example": partial(request, seed=0)})]
    torch.testing.assert_close(request(apply_passes(pipe, passes), 1), request(reference, 1))


def test_a_cache_that_new_ranks_would_lack_is_found():
    pipe = pipeline()
    pipe.__class__ = diffusers.WanPipeline
    fresh = patches_around(pipe)
    with_cache_dit("cache_dit", pipe)
    try:
        with pytest.raises(ValueError, match=r"WanPipeline\.__call__ has been set to cache_dit"):
            check_patches(*fresh)
    finally:
        pytest.importorskip("cache_dit").disable_cache(pipe)
    check_patches(*fresh)
