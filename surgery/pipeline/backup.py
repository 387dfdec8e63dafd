"""Taking back a call that has to begin again."""

from typing import Any

from torch import Tensor, nn

from surgery._torch.bulk import hook_tables, modules_in
from surgery.comm.simulation import has_values
from surgery.sharding.subclass import ShardedTensor
from surgery.state.watch import Watch, root_of

# Writes to larger tensors can't be undone. Running statistics fit.
_MOST_SAVED_BYTES = 1 << 18


class Backup:
    """The state before a call, with the hooks that it may install."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._watch = Watch(root_of(model, inputs))
        parts = [x.local if isinstance(x, ShardedTensor) else x for x in self._watch.tensors]
        self._values = Watch(parts, code=False)
        small = (x for x in parts if type(x) is Tensor and x.nbytes <= _MOST_SAVED_BYTES)
        self._values.keep_copies(small, compare=has_values())
        self._hooks = [(table, dict(table)) for table in hook_tables(modules_in([model]))]
        self._locals = [(x, x.spec, x.local) for x in self._watch.tensors if isinstance(x, ShardedTensor)]

    def restore(self) -> bool:
        """Whether all could be put back."""
        self._watch.restore()
        for table, hooks in self._hooks:
            table.clear()
            table.update(hooks)
        for tensor, spec, local in self._locals:
            if tensor.spec is spec:  # a block may have assigned to its buffer
                tensor.local = local
        return self._values.restore_values()
