"""``lazy_masks``: never write a large attention mask out."""

from dataclasses import dataclass

from surgery.layers.masks import DeferMasks
from surgery.passes._boundaries import entry_points, keep_padding_zero
from surgery.passes._transformers import attention_modules
from surgery.registry import Pass, register_pass
from surgery.rewrite.matching import select
from surgery.rewrite.plan import Plan


@register_pass("lazy_masks")
@dataclass(frozen=True)
class LazyMasksPass(Pass):
    """Keeps a large mask that the model makes as an expression, which attention evaluates block by block.

    Blocks that are wholly masked are skipped, and those that are wholly open get no mask. Any other use of
    the mask writes it out.
    """

    def plan(self, plan: Plan) -> None:
        if any(isinstance(other, LazyMasksPass) for other in plan.earlier):
            raise ValueError("lazy_masks conflicts with itself: it is already applied")
        attention, included = attention_modules(plan.model), select(plan.model, self.include or ())
        around = plan.find(
            lambda path, module: not path or path in included or not attention.isdisjoint(module.modules())
        )
        for path in entry_points(around):
            plan.wrap(
                path, DeferMasks(model=plan.model), "keeps the large masks that it makes as expressions"
            )
        for path in entry_points(select(plan.model, self.exclude or ())):
            plan.wrap(path, DeferMasks(is_on=False, model=plan.model), "writes its masks out")
        keep_padding_zero(plan, set(around.values()))
