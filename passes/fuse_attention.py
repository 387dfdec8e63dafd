"""``fuse_attention``: turn hand-written attention into SDPA."""

from dataclasses import dataclass

from surgery.passes._attention_pattern import fuse
from surgery.passes._transformers import has_softmax
from surgery.registry import Pass, register_pass
from surgery.rewrite.graphs import rewrite_forward
from surgery.rewrite.plan import Plan
from surgery.rewrite.tracing import TraceError


@register_pass("fuse_attention")
@dataclass(frozen=True)
class FuseAttentionPass(Pass):
    """Rewrites product, scale, mask, softmax, dropout and product to ``scaled_dot_product_attention``.

    Each module with a softmax in its own code is traced by itself. What can't be traced, or be shown
    to be equal, is left alone and reported.
    """

    before = ("patch_conv3d", "ring", "ulysses")

    def plan(self, plan: Plan) -> None:
        for path in plan.find(lambda _, module: has_softmax(module)):
            try:
                if not rewrite_forward(plan, path, fuse, "hand-written attention -> SDPA"):
                    plan.skip(path, "its softmax does not run with its present settings")
            except TraceError as reason:
                plan.skip(path, str(reason))
