"""The dispatcher: modes, wrapper tensors, and kernels of graphopt's own."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _pop_mode_temporarily,
)

__all__ = ["TorchDispatchMode"]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_Key = torch._C.DispatchKey
# PyTorch reserves this key for a library outside it. It comes before autograd's, and has no kernels.
_WRITE_KEY_NAME = "DeferredInit"
_WRITE_KEY = torch._C._parse_dispatch_key(_WRITE_KEY_NAME)
_WRITE_KEYS = torch._C.DispatchKeySet(_WRITE_KEY)
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))
_library("_").fallback(torch.library.fallthrough_kernel, _WRITE_KEY_NAME)
# Higher-order ops, such as `cond`, are dispatched in Python and ignore that fallback.
torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_WRITE_KEY)
for _op in torch._ops._higher_order_ops.values():
    _op.fallthrough(_WRITE_KEY)

without_torch_functions: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
without_modes: Callable[[], AbstractContextManager[None]] = _disable_current_modes
# Views and writes then keep no books for autograd.
below_autograd: Callable[[], AbstractContextManager[None]] = torch._C._AutoDispatchBelowADInplaceOrView
without_dynamo: Callable[[Any], Any] = torch._disable_dynamo

# Modes


def is_active(kind: type) -> bool:
    return any(type(mode) is kind for mode in _get_current_dispatch_mode_stack())


def find_mode(kind: type) -> Any:
    """The innermost active mode of this class, or None."""
    return next((mode for mode in reversed(_get_current_dispatch_mode_stack()) if type(mode) is kind), None)


def is_in_selective_checkpoint() -> bool:
    return any(
        type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack()
    )


def without_mode(kind: type) -> AbstractContextManager[Any]:
    """Suspends the innermost mode if it is of this class."""
    return _pop_mode_temporarily() if type(_get_current_dispatch_mode()) is kind else nullcontext()


def leave_mode_for_this_node(kind: type) -> None:
    """The autograd engine restores its thread's modes after each node."""
    if type(_get_current_dispatch_mode()) is kind:
        _pop_mode()


def mode_count() -> int:
    """Of dispatch modes, and of torch function modes."""
    return int(torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack())


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_being_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def is_being_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work on the caller."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def restore_math_bits() -> None:
    """Call it first in a `__torch_dispatch__`. It lasts until that returns.

    PyTorch ignores conjugate and negative bits there, even inside kernels that set them, such as `pinv`'s.
    """
    torch._C._dispatch_tls_set_dispatch_key_excluded(_Key.Conjugate, False)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_Key.Negative, False)


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Ops reach their kernels as they are: no autocast, autograd, inference mode or `torch.func`."""
    with ExitStack() as stack:
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            yield


@contextmanager
def unseen() -> Iterator[None]:
    """No mode and no write hook sees the ops."""
    with without_modes(), plain_dispatch(), without_write_hooks():
        yield


@contextmanager
def with_subclasses() -> Iterator[None]:
    """Undoes what `torch.tensor` turns off while it reads the items of a list."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(_Key.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(_Key.PythonTLSSnapshot, False),
    ):
        yield


@contextmanager
def without_fake_logs() -> Iterator[None]:
    """A fake kernel that refuses a call logs a traceback, as well as raising."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def is_composite(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name())) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd)
        and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CPU)
    )


def call_composite(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


# Wrapper tensors


def is_wrapper_class(kind: Any) -> bool:
    """Whether it turns each op into ops on other tensors, as DTensor does."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_memory(tensor: Tensor) -> bool:
    """False for a wrapper of any kind, and for a sparse tensor."""
    keys = torch._C._dispatch_keys(tensor)
    is_wrapper = keys.has(_Key.Python) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and bool(torch._C._has_storage(tensor))


def detach_with_version(tensor: Tensor) -> Tensor:
    """As `detach` does outside a dispatch mode, it shares the tensor's count of writes."""
    with torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False):
        return tensor.detach()


def keeping_version(*tensors: Tensor) -> Any:
    """Writes in this context are not counted. An inference tensor has no count."""
    counted = tuple(each for each in tensors if not each.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)


def make_wrapper(kind: type, shape: Any, stride: Any, offset: int, dtype: Any, device: Any) -> Any:
    """A tensor with no memory. Code that takes its address gets an error, and does not crash."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def refuse_address(wrapper: Tensor, message: str) -> None:
    """Code that only reads the wrapper's memory then gets an error too."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(wrapper), message)


def point_at(wrapper: Tensor, storage: Any, shape: Any, stride: Any, offset: int) -> None:
    """Changes the wrapper itself, unseen by its class and by autograd."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        without_write_hooks(),
    ):
        torch.ops.aten.set_.source_Storage_storage_offset(wrapper, storage, offset, shape, stride)


def restride(wrapper: Tensor, shape: Any, stride: Any, offset: int) -> None:
    """Changes a wrapper's own shape, as `squeeze_` and `resize_` must."""
    size = offset + sum((length - 1) * step for length, step in zip(shape, stride, strict=True)) + 1
    nothing = torch._C._construct_storage_from_data_pointer(
        0, wrapper.device, max(0, size) * wrapper.itemsize
    )
    point_at(wrapper, nothing, shape, stride, offset)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def assign_data(wrapper: Tensor, other: Tensor) -> None:
    """As `wrapper.data = other` would, if its class had no property of that name."""
    torch._C.TensorBase.data.__set__(wrapper, other)


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Each Python object becomes the other's tensor. C++ code that holds either tensor sees no change."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__


def is_held_by_cpp(tensor: Tensor) -> bool:
    """Then one of the references to the Python object is that code's."""
    return bool(tensor._use_count() > 1)


def before_composite(op: Any, hook: Callable[..., Any]) -> None:
    """`hook` sees each call under a mode or on a subclass, but for its own calls of the op.

    Unless it returns None, that is the result. Otherwise the call goes on to autocast and the later keys.
    """
    original = torch.library.get_kernel(op, _Key.PythonTLSSnapshot)
    is_in_hook = ContextVar("is_in_hook", default=False)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if not is_in_hook.get():
                token = is_in_hook.set(True)
                try:
                    if (result := hook(*args, **kwargs)) is not None:
                        return result
                finally:
                    is_in_hook.reset(token)
            return original.call_boxed(keys, *args, **kwargs)

    _library(op.namespace).impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)


# Hooks before writes


def wait_for_work(work: torch.ScriptObject) -> None:
    """As a collective returns it to a tensor subclass. A synchronous one of NCCL's has none inside."""
    if (unboxed := torch._C._distributed_c10d.Work.unbox(work)) is not None:
        unboxed.wait()


def all_ops() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = name.partition("::")
        packet, _, overload = overload.partition(".")
        found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        if found is not None:
            yield found


def add_write_hook(op: Any, hook: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """`hook(op, args, kwargs)` runs before the op, on each thread that has enabled write hooks."""
    # A number in a tensor's place reaches Python as a number, and only some ops take it back as one.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    tensors = [
        at for at, each in enumerate(op._schema.arguments) if "Tensor" in str(each.type) and not takes_numbers
    ]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_write_hooks(), torch._C.DisableTorchFunction():
            hook(op, args, kwargs)
            if any(type(args[at]) in (bool, int, float, complex) for at in tensors if at < len(args)):
                args = tuple(
                    _as_tensor(each, args) if at in tensors else each for at, each in enumerate(args)
                )
            return op(*args, **kwargs)

    _library(op.namespace).impl(op, without_dynamo(kernel), _WRITE_KEY_NAME)


def _as_tensor(item: Any, args: Any) -> Any:
    """For a number, a tensor that promotes the other operand as the number does."""
    if type(item) not in (bool, int, float, complex):
        return item
    other = next((each for each in args if isinstance(each, Tensor)), item)
    with _disable_current_modes():
        widest = torch.tensor(
            item, dtype={float: torch.float64, complex: torch.complex128}.get(type(item)), device="cpu"
        )
        wanted = torch.result_type(other, item)
        return widest if torch.result_type(other, widest) == wanted else widest.to(wanted)


def enable_write_hooks(is_on: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_WRITE_KEY, is_on)


def without_write_hooks() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(_WRITE_KEYS)
    return context


def sees_writes() -> bool:
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(_WRITE_KEY)
