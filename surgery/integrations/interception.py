"""Taking over a library's kernel wherever it is referred to, for the calls that have a distributed argument.

Torch shows a tensor subclass each call of an operator, but not that of a Python function. Replacing the
function in its module would miss those who have already imported it, or keep it in an attribute or a
``partial``. So the function stays the same object, and gets a new body.
"""

import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from types import CodeType, FunctionType, ModuleType
from typing import Any

from surgery._torch import named_arguments, overload_of
from surgery.sharding.attention.calls import call_gathered
from surgery.sharding.attention.foreign import substitute
from surgery.sharding.plan import SUBSTITUTES

#: Takes the kernel's name, the kernel, and the arguments of a call by name, with the defaults.
Convention = Callable[[str, Callable[..., Any], dict[str, Any]], Any]


def intercept(module: ModuleType, name: str, convention: Convention, needs: Collection[str] = ()) -> None:
    """Have ``convention`` take such calls of a function or an operator of ``module``.

    One that is missing, or lacks the parameters that the convention ``needs``, is of another version of the
    library. It is left alone, and so gathers or raises like any unknown kernel.
    """
    kernel: Any = vars(module).get(name)
    if (overload := overload_of(kernel)) is not None:
        known = named_arguments(overload, (), {}).keys()

        def on_shards(*args: Any, **kwargs: Any) -> Any:
            arguments = named_arguments(overload, args, kwargs)
            if outputs := [key for key in kwargs if key not in known]:  # another overload's
                return call_gathered(f"{name} with {outputs[0]}", kernel, arguments, outputs)
            return convention(name, kernel, arguments)

        if known >= set(needs) and overload not in SUBSTITUTES:  # or else the user has registered it
            substitute(kernel, on_shards)
    elif isinstance(function := inspect.unwrap(kernel), FunctionType):
        parameters = inspect.signature(function).parameters
        is_by_name = all(p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters.values())
        if is_by_name and parameters.keys() >= set(needs) and not function.__closure__:
            _redirect(function, name, convention)


def _redirect(function: FunctionType, name: str, convention: Convention) -> None:
    """The new body runs in the library's globals, so the substitute is put there."""
    target, scope = f"_surgery_{function.__name__}", function.__globals__
    if target in function.__code__.co_names:
        return
    original = FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    scope[target] = substitute(original, lambda **arguments: convention(name, original, arguments))
    function.__code__ = _forwarding(function, target)


def _forwarding(function: FunctionType, target: str) -> CodeType:
    """A body that passes all arguments to the global ``target`` by name.

    It has the parameters of ``function``, from which libraries read what a kernel can do.
    """
    parameters = [Parameter(p.name, p.kind) for p in inspect.signature(function).parameters.values()]
    passed = ", ".join(str(p) if p.kind is p.VAR_KEYWORD else f"{p.name}={p.name}" for p in parameters)
    source, old = (
        f"def {function.__name__}{inspect.Signature(parameters)}: return {target}({passed})",
        function.__code__,
    )
    (code,) = (
        each for each in compile(source, old.co_filename, "exec").co_consts if isinstance(each, CodeType)
    )
    return code.replace(co_firstlineno=old.co_firstlineno)
