"""Inductor, called on a graph of ATen ops with no Dynamo and no autograd around it."""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._python_dispatch import _disable_current_modes

Decompositions = Mapping[Any, Callable[..., Any]]
_ALLOCATORS = ("empty_strided", "empty_strided_cpu", "empty_strided_cuda")
_SETTINGS = {"triton.cudagraphs": False, "cpp_wrapper": False, "freezing": False, "size_asserts": False}


class TooMuchMemory(Exception):
    """Compiled code was about to allocate more than it may. It has changed nothing."""


class _Allowance(threading.local):
    bytes: float = math.inf


_allowance = _Allowance()


def _counting(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def counted(shape: Sequence[int], stride: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
        span = sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) + 1
        _allowance.bytes -= span * (args[0] if args else kwargs["dtype"]).itemsize * all(shape)
        if _allowance.bytes < 0:
            raise TooMuchMemory
        return allocate(shape, stride, *args, **kwargs)

    counted.is_counting = True  # type: ignore[attr-defined]
    return counted


@functools.cache
def _tables() -> tuple[Any, Any, Any]:
    """Importing Inductor takes seconds."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import fallbacks, lowerings

    return select_decomp_table(), lowerings, fallbacks


def is_decomposed(op: Any) -> bool:
    return op in _tables()[0]


def is_lowered(op: Any) -> bool:
    """Whether Inductor writes its own code for the op, and does not call ATen's."""
    _, lowerings, fallbacks = _tables()
    return op in lowerings and op not in fallbacks


class Traced:
    """A function, decomposed for arguments like these. `dynamic` has the axes of each that may vary."""

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        arguments: Sequence[Tensor | int],
        dynamic: Sequence[Sequence[int]],
        decompositions: Decompositions,
    ) -> None:
        self._shapes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._shapes)
        with self._compiling():
            self._fakes = [self._fake(f"input{i}", *each) for i, each in enumerate(zip(arguments, dynamic))]  # noqa: B905
            with self._mode, enable_python_dispatcher():
                self.module: fx.GraphModule = make_fx(function, {**_tables()[0], **decompositions})(
                    *self._fakes
                )
        self.module.graph.eliminate_dead_code()
        self.module.recompile()

    def _fake(self, name: str, argument: Tensor | int, axes: Sequence[int]) -> Any:
        source = ConstantSource(name)
        if not isinstance(argument, Tensor):
            symbol = self._shapes.create_symbol(argument, source, DimDynamic.DUCK)
            return self._shapes.create_symintnode(symbol, hint=argument, source=source)
        kinds = [DimDynamic.DUCK if axis in axes else DimDynamic.STATIC for axis in range(argument.dim())]
        # Compiled code starts from the address, so neither the offset nor the base is of interest.
        like = torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")
        fake = self._mode.from_tensor(
            like, source=source, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds)
        )
        fake.fake_device = argument.device
        return fake

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        context = torch._guards.TracingContext(self._mode)
        with _disable_current_modes(), torch._guards.tracing(context), torch.no_grad():
            yield

    def compile(self) -> "Compiled":
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner

        output = self.module.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # these keep their strides
        with self._compiling(), config.patch(_SETTINGS), torch.random.fork_rng(devices=[]):
            code = compile_fx_inner(self.module, self._fakes, is_inference=True)
        return Compiled(code, self._shapes, self._fakes)


class Compiled:
    def __init__(self, code: Any, shapes: ShapeEnv, fakes: Sequence[Any]) -> None:
        self._call, self._shapes = code.current_callable, shapes
        self._guards = shapes.produce_guards_expression(fakes, ignore_static=False)
        wrapper = vars(sys.modules[f"torch._inductor.runtime.compile_tasks.{code.cache_key}"])
        for name in _ALLOCATORS:
            if name in wrapper and not hasattr(wrapper[name], "is_counting"):
                wrapper[name] = _counting(wrapper[name])

    def serves(self, arguments: Sequence[Tensor | int]) -> bool:
        """Whether their lengths and strides are among those that the code is right for."""
        likes = [
            torch.empty_strided(each.shape, each.stride(), device="meta")
            if isinstance(each, Tensor)
            else each
            for each in arguments
        ]
        return not self._guards or bool(self._shapes.evaluate_guards_expression(self._guards, likes))

    def __call__(self, arguments: Sequence[Tensor | int], allowance: float) -> Sequence[Tensor]:
        """All that it allocates, whether or not it frees some of that, is within `allowance` bytes."""
        _allowance.bytes = allowance
        try:
            return self._call(list(arguments))  # type: ignore[no-any-return]
        finally:
            _allowance.bytes = math.inf


def is_inside_torch_compile() -> bool:
    """Whether the caller has been called by something that `torch.compile` has made for Inductor."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and getattr(
            frame.f_locals.get("self"), "compiler_config", None
        ):
            return True
        frame = frame.f_back
    return False


def is_made_by_torch_compile(function: nn.Module | Callable[..., Any] | None) -> bool:
    """For Inductor, as other backends have no settings."""
    owner = getattr(function, "__func__", function)
    settings = getattr(owner, "__dict__", {}).get("get_compiler_config")
    return settings is not None and bool(settings())
