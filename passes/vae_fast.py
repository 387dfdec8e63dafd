"""``vae_fast``: width sharding, with the exact rewrites that save time or memory."""

from surgery.registry import register_pass

register_pass(
    "vae_fast", ["patch_conv3d", "fold_upsample", "fold_padding", "chunk", "fast_conv", "lazy_masks"]
)
