"""The exchange that the dgc pass adds, on torch.distributed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from graphopt._core import ranks as _ranks
from graphopt.torch._compat.tensors import process_group
from graphopt.torch._ir.operators import operator
from graphopt.torch._ir.writer import Json

_EXCHANGES = ("graphopt.all_reduce.default", "graphopt.all_gather.default")
_present: ContextVar["Ranks"] = ContextVar("ranks")


class Ranks:
    """The processes that run one program, in a group of their own so that it can have its own time-out."""

    def __init__(self, count: int, group_name: str, timeout: float, device: torch.device) -> None:
        self.bytes_sent = 0
        self._timeout, self._device = timeout, device
        members = None
        if dist.is_initialized():
            parent = process_group(group_name) if group_name else dist.group.WORLD
            members = dist.get_process_group_ranks(parent)
        advice = f"start it with torchrun --nproc-per-node {count}, and call init_process_group before load"
        _ranks.require_count(count, len(members) if members else 1, advice)
        with self.reporting_timeouts():
            self.group = dist.new_group(
                members, timedelta(seconds=timeout), use_local_synchronization=bool(group_name)
            )

    @contextmanager
    def reporting_timeouts(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise _ranks.no_answer(self._timeout, error) from error

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.bytes_sent = 0
        token = _present.set(self)
        try:
            yield
        finally:
            _present.reset(token)

    def require_agreement(self, what: str, own: int) -> None:
        def gather(number: int) -> list[int]:
            numbers = torch.empty(self.group.size(), dtype=torch.int64, device=self._device)
            with self.reporting_timeouts():
                dist.all_gather(list(numbers.split(1)), numbers.new_tensor([number]), self.group)
            return list(numbers.tolist())

        _ranks.require_agreement(gather, what, own)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Broadcasts the first rank's tensors, as DistributedDataParallel does with parameters."""
        with self.reporting_timeouts(), torch.no_grad():
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, group=self.group, group_src=0)
                tensor.copy_(dense)


def join(program: Json, timeout: float, device: torch.device) -> Ranks | None:
    """Checks that all ranks run the same program. None for a program that exchanges no gradients."""
    attributes = next((op["attrs"] for op in program["ops"] if op["op"] in _EXCHANGES), None)
    running = dist.get_world_size() if dist.is_initialized() else 1
    if attributes is None:
        _ranks.require_one_rank((entry["name"] for entry in program["inputs"]), running)
        return None
    count = attributes["group_size"] or running
    if count == 1:
        return None
    ranks = Ranks(count, attributes.get("group_name", ""), timeout, device)
    # Ranks may have batches of different sizes, so types and lines of source are left out.
    outline = [
        (op["op"], op.get("in"), op.get("attrs")) for op in program["ops"] if op.get("phase") == "update"
    ]
    ranks.require_agreement("the program", _ranks.fingerprint(repr((len(program["ops"]), outline)).encode()))
    return ranks


@operator('(Tensor vector, int group_size, str group_name="") -> Tensor')
def all_reduce(vector: Tensor, group_size: int, group_name: str = "") -> Tensor:
    """A `group_size` of 0 stands for any number of ranks."""
    ranks, total = _present.get(None), vector.clone()
    if ranks is None and group_size == 0:
        return total
    assert ranks is not None
    with ranks.reporting_timeouts():
        dist.all_reduce(total, group=ranks.group)
    ranks.bytes_sent += vector.nbytes
    return total


@operator('(Tensor vector, int group_size, str group_name="") -> Tensor')
def all_gather(vector: Tensor, group_size: int, group_name: str = "") -> Tensor:
    ranks, rows = _present.get(), vector.new_empty(group_size, len(vector))
    with ranks.reporting_timeouts():
        dist.all_gather(list(rows), vector.contiguous(), ranks.group)
    ranks.bytes_sent += vector.nbytes
    return rows.view(-1)


@operator("(Tensor positions, Tensor items, int length, int parts) -> Tensor")
def add_up(positions: Tensor, items: Tensor, length: int, parts: int) -> Tensor:
    """Scatter-adds one rank at a time. A GPU adds to a repeated index in any order, so ranks would drift."""
    total = items.new_zeros(length)
    for some_positions, some_items in zip(positions.view(parts, -1), items.view(parts, -1), strict=True):
        total.index_add_(0, some_positions, some_items)
    return total
