"""Host memory behind torch's PrivateUse1 device, with the CPU's kernels.

torch treats it as an accelerator: autograd runs its backward passes on a thread of their own, and it has its
own random generator. Kernels refuse operands on the host. Like an NPU, it makes float32 of float64, and its
kernels return contiguous results. Each process has one device, ``npu:0``. It has one stream and no autocast.
"""

from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils import backend_registration

from standin.counts import count_blocking_copy, count_kernel, count_lost_float64, launched

SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
NAME, KEY = "npu", "PrivateUse1"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_"}
# Their results have sizes or values that the host must read.
_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_libraries = []  # a library's kernels last as long as it does


class _Event:
    """Waiting for one drains the queue only if no kernel has been launched since."""

    def record(self, stream):
        self._launched = launched["kernels"]

    def synchronize(self):
        if launched["kernels"] == self._launched:
            count_blocking_copy("event")


class _Module:
    """``torch.npu``."""

    Event = _Event

    def __init__(self):
        self.default_generators = (torch.Generator(),)
        self.conv, self.matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        if index:
            raise RuntimeError(f"invalid device ordinal {index}")

    def device(self, device):
        return nullcontext(self.set_device(device))

    def synchronize(self, device=None):
        count_blocking_copy("synchronize")

    def current_stream(self, device=None):
        return None

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.default_generators[0].manual_seed(seed + 1)  # so that its numbers are not the host's

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)


module = _Module()


def _guard_that_survives_errors():
    """A device guard that keeps an error in a backward pass from aborting the process.

    torch calls the guard as it unwinds, and a call into Python fails while an error is pending. So the guard
    takes the error, and ``backward`` raises it afterwards.
    """
    pending, run_backward = [], torch.autograd._engine_run_backward

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            try:
                partial(int)()  # Python looks for a pending error after a call into C
            except SystemError as error:
                pending.append(error.__cause__)
            return torch._C._autograd.DeviceType.PrivateUse1

    def run_backward_and_raise(*args, **kwargs):
        try:
            return run_backward(*args, **kwargs)
        except SystemError:
            if not pending:
                raise
        raise pending.pop()

    torch.autograd._engine_run_backward = run_backward_and_raise
    return Guard()


def register():
    guard = _guard_that_survives_errors()
    backend_registration._setup_privateuseone_for_python_backend(NAME, module, device_guard=guard)
    library("_").fallback(_dispatch, KEY)
    kernels = library("aten")
    for op in _with_generic_kernels():
        kernels.impl(op, partial(_dispatch, op), KEY)
    kernels.impl("_copy_from", _copy_from, KEY)
    kernels.impl("_to_copy", _to_copy, KEY)
    _give_storages_an_allocator()


def library(namespace, kind="IMPL"):
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def is_on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


@contextmanager
def unobserved():
    """What a kernel does inside is hidden from modes, as it is in C++."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def host_view(tensor):
    """A host tensor on the same memory."""
    if not is_on_device(tensor):
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if tensor.numel() or hasattr(tensor.untyped_storage(), "memory"):
        view.set_(tensor.untyped_storage().memory)
    view = view.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def launch(op, function, *args, **kwargs):
    """Run ``function`` on host memory as the device's kernel for ``op``."""
    name, views = op.overloadpacket.__name__, {}

    def to_host(value):
        if isinstance(value, list | tuple):
            return [to_host(item) for item in value]
        if isinstance(value, Tensor):
            view = host_view(value)
            views[id(view)] = value
            return view
        return _CPU if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value)) if type(value) is list else tuple(map(to_device, value))
        if not isinstance(value, Tensor):
            return value
        if (argument := views.get(id(value))) is not None and op._schema.is_mutable:
            return _resized_like(argument, value)
        keeps_strides = name in _ALLOCATIONS or kwargs.get("memory_format") not in (
            None,
            torch.preserve_format,
        )
        return _device_tensor(value if keeps_strides else value.contiguous())

    with unobserved(), _device_generator() if _is_random(op) else nullcontext():
        _check_operands(op, name, args, kwargs)
        if name not in _ALLOCATIONS:
            count_kernel(name)
        operands, options = to_host(args), {key: to_host(value) for key, value in kwargs.items()}
        return to_device(function(*operands, **options))


def _dispatch(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:  # these kernels touch no data
        return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
    return launch(op, op, *args, **kwargs)


def _with_generic_kernels():
    """The operators for which torch would run a slower decomposition in place of the fallback."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    generic = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in torch._C._dispatch_get_all_op_names():
        if (
            name.startswith("aten::")
            and has_kernel(name, "CPU")
            and any(has_kernel(name, k) for k in generic)
        ):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")
    yield from (aten.convolution.default, aten.convolution_backward.default, aten.clone.default)


def _check_operands(op, name, args, kwargs):
    """Refuses tensors on the host but for scalars and indices, and counts what makes the host wait."""
    operands = [*args, *kwargs.values()]
    if name in _INDEXING:
        indices = [index for index in operands.pop(1) if index is not None]
        waits = any(index.is_cpu or index.dtype == torch.bool for index in indices)
    else:
        waits = not _READ_BY_HOST.isdisjoint(op.tags) and kwargs.get("output_size") is None
    tensors = [x for value in operands for x in (value if isinstance(value, list) else [value])]
    if any(isinstance(x, Tensor) and x.ndim and not is_on_device(x) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got npu:0 and cpu")
    if waits:
        count_blocking_copy(name)


def _to_copy(source, *, non_blocking=False, **options):
    """torch's own would ask for pinned memory, for which Python can't register an allocator."""
    if non_blocking and options.get("device") == _CPU:
        return _copy_from(source, torch.empty_like(source, **options), non_blocking)
    generic = torch._C.DispatchKey.CompositeExplicitAutograd
    with torch._C._DisableTorchDispatch():
        return aten._to_copy.default._op_dk(generic, source, non_blocking=non_blocking, **options)


def _copy_from(source, target, non_blocking=False):
    with unobserved():
        if target.numel():
            count_kernel("copy_")
            if (target.is_cpu or source.is_cpu) and not non_blocking:
                count_blocking_copy(f"copy to {target.device.type}")
        host_view(target).copy_(host_view(source))
    return target


@cache
def _is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


@contextmanager
def _device_generator():
    """The CPU's kernels draw from the host's generator, so it takes the device's state for a while."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(module.get_rng_state())
    try:
        yield
    finally:
        module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.memory = memory
    return storage


def _device_tensor(host):
    if host.dtype in (torch.float64, torch.complex128):
        count_lost_float64()
        host = host.to(torch.complex64 if host.is_complex() else torch.float32)
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _resized_like(tensor, host):
    return (
        tensor if (tensor.shape, tensor.stride()) == (host.shape, host.stride()) else _point_at(tensor, host)
    )


def _point_at(tensor, host):
    geometry = host.storage_offset(), host.shape, host.stride()
    return _dispatch(
        aten.set_.source_Storage_storage_offset, tensor, _device_storage(host.untyped_storage()), *geometry
    )


def _give_storages_an_allocator():
    """Python can't register one, so the two methods that need it work on the host's memory."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def clone_anywhere(self):
        return _device_storage(clone(self.memory)) if self.device.type == NAME else clone(self)

    def resize_anywhere(self, size):
        resize(self.memory if self.device.type == NAME else self, size)
        return self

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone_anywhere, resize_anywhere
