"""``chunk_tokens``: run MLPs, and the head with its loss, in chunks of the sequence."""

from dataclasses import dataclass

from torch import nn

from surgery.layers.tokens import DeferProducts, WriteOutArguments
from surgery.passes._boundaries import entry_points, keep_padding_zero
from surgery.passes._transformers import attention_modules
from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan


@register_pass("chunk_tokens")
@dataclass(frozen=True)
class ChunkTokensPass(Pass):
    """Never holds the wide tensors between a product that widens the tokens and what narrows them again.

    Such a stretch runs in chunks of tokens, and again in the backward pass. Any other use of one of its
    tensors computes that in full.

    Args:
        tokens: How many are in a chunk. Default: 256 on the CPU, and 2,048 on an accelerator.
    """

    conflicts = ("chunk_tokens",)

    tokens: int | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < 1:
            raise ValueError(f"a chunk must have at least one token, not {self.tokens}")

    def plan(self, plan: Plan) -> None:
        if not (found := plan.find(lambda _, module: _has_a_matrix(module))):
            plan.note("it looks for modules that have a weight matrix")
            return
        attention, owners = attention_modules(plan.model), {*found.values()}
        for path, module in plan.model.named_modules():
            inside, reason = {*module.modules()}, plan.ruled_out(module)
            is_excluded = reason == "excluded"
            for method in entry_points({path: module}) if is_excluded or inside & owners else ():
                wrapper = DeferProducts(plan.model, self.tokens, plan.report, is_on=not reason)
                if reason:
                    plan.edits.append(Wrap(*resolve_method(plan.model, method), wrapper))
                else:
                    plan.wrap(method, wrapper, "runs what it widens in chunks of tokens")
                if is_excluded or inside & attention:
                    plan.edits.append(Wrap(*resolve_method(plan.model, method), WriteOutArguments()))
        keep_padding_zero(plan, {plan.model})
        plan.note("it does nothing in a compiled or exported graph, or under inference_mode")


def _has_a_matrix(module: nn.Module) -> bool:
    return any(weight.ndim == 2 for weight in module.parameters(recurse=False))
