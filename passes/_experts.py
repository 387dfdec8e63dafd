"""How ``tensor_parallel`` splits the weights of a mixture of experts that are packed into one tensor.

Any layout gives the same result. These need one all-reduce for all the experts of a layer.
"""

from torch import Tensor, nn

from surgery.comm.group import Group
from surgery.passes._transformers import names_used
from surgery.sharding.layout import Layout
from surgery.sharding.rules.matmul import GROUPED_ALIGNMENT

_LEAST_FEATURES = 8


def packed_weights(module: nn.Module) -> dict[str, Tensor]:
    """The parameters with a matrix for each expert. Torch's own layers, such as ``Conv1d``, have none."""
    if any(base.__module__.startswith("torch.") for base in type(module).__mro__[:-2]):
        return {}
    stacks = ((name, weight) for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3)
    return {name: x for name, x in stacks if x.size(0) > 1 and min(x.shape[1:]) >= _LEAST_FEATURES}


def expert_layouts(module: nn.Module, group: Group) -> dict[str, Layout]:
    """By name. The last weight is taken for the down projection, and all are split by its inputs."""
    *ups, (last, down) = (weights := packed_weights(module)).items()
    for outputs, inputs in (1, 2), (2, 1):  # as in nn.Linear, or transposed
        hidden, features = down.size(outputs), down.size(inputs)
        if ups and all(up.size(inputs) == hidden and up.size(outputs) % features == 0 for _, up in ups):
            is_aligned = features % GROUPED_ALIGNMENT == 0 and features >= GROUPED_ALIGNMENT * group.size
            row = Layout.even(group, inputs, features, unit=GROUPED_ALIGNMENT if is_aligned else 1)
            in_halves = not names_used(module).isdisjoint({"chunk", "split", "unbind"})
            columns = {name: _column(row, outputs, up.size(outputs), in_halves) for name, up in ups}
            return columns | {last: row}
    return {name: Layout.even(group, 1, weight.size(1)) for name, weight in weights.items()}


def _column(row: Layout, dim: int, size: int, in_halves: bool) -> Layout:
    """The gate and the up projection may share a tensor, in halves or interleaved."""
    parts = size // row.size
    if in_halves:
        return Layout(row.group, dim, row.bounds, parts)
    return Layout(row.group, dim, tuple(parts * bound for bound in row.bounds))
