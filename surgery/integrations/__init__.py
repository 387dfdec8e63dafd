"""What is known of other libraries. None of them is imported here until the user has imported it.

Nor is any touched until a pass that shards tensors is applied.
"""

from surgery.integrations import checkpoints  # noqa: F401
from surgery.integrations.attention_dispatchers import adopt_diffusers, adopt_transformers
from surgery.integrations.attention_kernels import adopt_flash, adopt_npu, adopt_sage, adopt_xformers
from surgery.integrations.imports import ImportWatcher
from surgery.integrations.training import prepare
from surgery.sharding.context import Context

__all__ = ["prepare"]

_watcher = ImportWatcher(
    {
        "flash_attn.flash_attn_interface": adopt_flash,
        "flash_attn_interface": adopt_flash,
        "flash_attn_3.flash_attn_interface": adopt_flash,
        "sageattention.core": adopt_sage,
        "xformers.ops.fmha": adopt_xformers,
        "mslk.attention.fmha": adopt_xformers,
        "torch_npu": adopt_npu,
        "diffusers.models.attention_dispatch": adopt_diffusers,
        "transformers.modeling_flash_attention_utils": adopt_transformers,
    }
)
Context.preparations.append(_watcher.start)
