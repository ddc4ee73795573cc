"""Several ranks under Paddle's launcher, whose executor runs the collectives itself."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoResult
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from graphopt._core import ranks as _ranks

_Result = TypeVar("_Result")


class Ranks:
    def __init__(self, count: int, ring: int, timeout: float) -> None:
        self.ring, self._timeout = ring, timeout
        self._group = dist.get_group(ring) if dist.is_initialized() else None
        count = count or dist.get_world_size()
        advice = (
            f"start it with python -m paddle.distributed.launch --nproc_per_node {count}, "
            "and call init_parallel_env before load"
        )
        _ranks.require_count(count, self._group.nranks if self._group else 1, advice)

    def in_time(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` with a time-out, on a daemon thread. Paddle's own time-out is half an hour."""
        result: Future[_Result] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(self._timeout)
        except NoResult:
            raise _ranks.no_answer(self._timeout, "a collective has not ended") from None
        except (OSError, RuntimeError) as error:
            if any(library in str(error).lower() for library in ("gloo", "nccl")):
                raise _ranks.no_answer(self._timeout, error) from error
            raise

    def require_agreement(self, what: str, own: int) -> None:
        def gather(number: int) -> list[int]:
            numbers: list[Any] = []
            with paddle.base.dygraph.guard():
                self.in_time(
                    lambda: dist.all_gather(numbers, paddle.to_tensor([number], "int64"), self._group)
                )
                return [int(each.item()) for each in numbers]

        _ranks.require_agreement(gather, what, own)

    def share(self, array: NDArray[Any]) -> NDArray[Any]:
        """Broadcasts the first rank's array, as DataParallel does with parameters."""
        with paddle.base.dygraph.guard():
            tensor = paddle.to_tensor(array.reshape(-1).view("uint8"))
            self.in_time(
                lambda: dist.broadcast(tensor, self._group.ranks[0] if self._group else 0, self._group)
            )
            return np.asarray(tensor.numpy()).view(array.dtype).reshape(array.shape)


def join(program: paddle.static.Program, state: Iterable[str], timeout: float) -> Ranks | None:
    """Checks that all ranks run the same program. None if it does not say how many ranks it is for."""
    ops = program.global_block().ops
    exchanges = [
        op for op in ops if op.name() in ("pd_op.all_reduce", "pd_op.all_gather") and op.has_attr("nranks")
    ]
    if not exchanges:
        _ranks.require_one_rank(state, dist.get_world_size())
        return None
    if dist.get_world_size() == 1 and not any(op.int_attr("nranks") for op in exchanges):
        for op in exchanges:  # a sum over one rank is its operand, and Paddle has no group of one
            op.result(0).replace_all_uses_with(op.operand_source(0))
            op.erase()
        return None
    ranks = Ranks(exchanges[-1].int_attr("nranks"), exchanges[-1].int_attr("ring_id"), timeout)
    # Ranks may have batches of different sizes, so only the update's constants are compared.
    start = max((i for i, op in enumerate(ops) if op.name().endswith("_grad")), default=0)
    outline = [op.name() for op in ops], [op.attrs().get("value") for op in ops[start:]]
    ranks.require_agreement("the program", _ranks.fingerprint(repr(outline).encode()))
    return ranks
