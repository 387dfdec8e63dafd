"""Building a model without memory for its parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakTensorKeyDictionary


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that are built inside get their parameters on ``meta``, to be filled by ``load_checkpoint``.

    Unlike under ``torch.device("meta")``, all else is computed as usual. That keeps the tensors that no
    checkpoint has, such as a rotary table in a non-persistent buffer.
    """
    emptied = WeakTensorKeyDictionary()  # a parameter that is registered twice stays tied

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if parameter not in emptied:
            emptied[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(emptied[parameter]).update(vars(parameter))
        blank: nn.Parameter = emptied[parameter]
        return blank

    with register_module_parameter_registration_hook(empty):  # type: ignore[arg-type]
        yield
