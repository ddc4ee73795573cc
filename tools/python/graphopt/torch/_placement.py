"""Puts a model on its device, and streams the parameters for which the device has no room."""

import functools
import gc
import itertools
import os
import shutil
import weakref
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.budgets import size_text
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.torch._compat import optimizers
from graphopt.torch._compat.tensors import holders_of_storage, is_plain, storage_id
from graphopt.torch._ir.devices import with_index
from graphopt.torch._lazy.backing import Kind, Tiers
from graphopt.torch._lazy.calls import meta_of
from graphopt.torch._lazy.entry import install
from graphopt.torch._lazy.limits import ModelState, OutOfMemoryError, default_host_bytes, free_memory
from graphopt.torch._lazy.streamed import StreamedTensor, streamed_copy

_STATE_COPIES = 2  # of a trained parameter, as Adam has
_MOST_WITHOUT_STREAMING = 0.5  # of the device's memory, for weights, gradients and optimizer state
_RESIDENT_SHARE = 0.25  # of it, for those that stay when others are streamed
_SMALL_SHARE = 2**-14  # of it, for a trained weight that is not worth a transfer
_MOST_UNASKED = 0.9  # in place of the first, for a model that `fit` was not asked to place


def _footprint(parameter: Tensor, state_copies: float = _STATE_COPIES) -> int:
    """With its gradient and its optimizer state."""
    return int(parameter.nbytes * (1 + (1 + state_copies) * parameter.requires_grad))


def is_worth_streaming(resident: int, total: int) -> bool:
    """`resident` is what weights, gradients and optimizer state would take of the device's `total`."""
    return resident > _MOST_WITHOUT_STREAMING * total


def select_streamed(candidates: list[nn.Parameter], resident: int, total: int) -> list[nn.Parameter]:
    frozen, trained, streamed = list[nn.Parameter](), list[nn.Parameter](), list[nn.Parameter]()
    for each in sorted(candidates, key=lambda each: -each.nbytes):
        (trained if each.requires_grad else frozen).append(each)
    # Trained weights go together. A large gradient that stayed would pin a segment of the caching
    # allocator, and the update might then find no room.
    if resident - sum(map(_footprint, frozen)) > _RESIDENT_SHARE * total:
        streamed = [each for each in trained if each.nbytes > _SMALL_SHARE * total]
        resident -= sum(map(_footprint, streamed))
    for each in frozen:
        if resident > _RESIDENT_SHARE * total:
            streamed.append(each)
            resident -= each.nbytes
    return streamed


@dataclass
class Placement:
    """It is chosen before anything is moved or allocated."""

    device: torch.device
    device_memory: int | None
    host_bytes: int
    disk: Path | None
    streamed: list[nn.Parameter]

    @staticmethod
    def choose(
        model: nn.Module, device: Any, device_memory: int | None, host_memory: int | None, disk: Any
    ) -> "Placement":
        parameters = list(model.parameters())
        if any(each.is_meta or nn.parameter.is_lazy(each) for each in parameters):
            raise GraphoptError(
                "device=, device_memory= and disk= need a model whose weights exist; load them"
            )
        devices = (each.device for each in parameters if not each.is_cpu)
        device = _checked_device(next(devices, "cpu") if device is None else device)
        folder = None if disk is None else _checked_folder(disk)
        if host_memory is None:
            host_memory = default_host_bytes()
        host_bytes = host_memory if device.type == "cuda" else 0
        placement = Placement(device, device_memory, host_bytes, folder, [])
        if host_bytes or folder:
            placement.choose_streamed(model)
        elif device.type == "cpu" and device_memory is not None:
            _require_room_without_disk(model, device_memory)
        return placement

    def choose_streamed(self, model: nn.Module) -> None:
        there = sum(
            each.nbytes
            for each in model.parameters()
            if each.device == self.device and type(each) is not StreamedTensor
        )
        total = self._free_memory(self.device) + there
        if self.device.type == "cpu" and self.device_memory is not None:
            total = self.device_memory
        resident = sum(_footprint(each) for each in model.parameters() if type(each) is not StreamedTensor)
        resident += sum(each.nbytes for each in model.buffers())
        if not is_worth_streaming(resident, total):
            return
        candidates = _streamable(model, self.device)
        self.streamed = select_streamed(candidates, resident, total)
        self._require_room()

    def _require_room(self) -> None:
        weights = sum(each.nbytes for each in self.streamed)
        gradients = sum(each.nbytes for each in self.streamed if each.requires_grad)
        on_disk = shutil.disk_usage(self.disk).free if self.disk else 0
        if weights + gradients > self.host_bytes + on_disk:
            raise OutOfMemoryError(
                f"The host is out of memory. Streamed weights take {size_text(weights)} and their gradients "
                f"{size_text(gradients)}, and Adam's state would take "
                f"{size_text(_STATE_COPIES * gradients)}. The host has {size_text(self.host_bytes)} for "
                f"them, and the disk {size_text(on_disk)}. Try a larger host_memory=, or disk= with "
                "more room",
                BUDGET_NOT_MET,
            )

    def _free_memory(self, device: torch.device) -> int:
        if device.type != "cuda" or self.device_memory is None:
            return free_memory(device)
        free, total = torch.cuda.mem_get_info(device)
        used = total - free - torch.cuda.memory_reserved(device) + torch.cuda.memory_allocated(device)
        return min(free_memory(device), int(self.device_memory - used))

    def streamed_bytes(self) -> int:
        return sum(map(_footprint, self.streamed))

    def apply(self, model: nn.Module, state: ModelState) -> None:
        install()
        _install()
        tiers = tiers_of(model) or Tiers(state, self.device, self.host_bytes, self.disk)
        while self.streamed:
            parameter = self.streamed.pop()
            meta, gradient = meta_of(parameter).to(self.device), parameter.grad
            kind = Kind.WEIGHT if parameter.requires_grad else Kind.FROZEN_WEIGHT
            try:
                optimizers.take_place_of(parameter, streamed_copy(tiers, parameter.detach(), meta, kind))
            except optimizers.IsShared:
                continue
            if gradient is not None:
                meta = meta.to(self.device, gradient.dtype)
                parameter.grad = streamed_copy(tiers, gradient, meta, Kind.GRADIENT)
        model.to(self.device)
        if self.device_memory is not None and self.device.type == "cuda":
            state.room = self._free_memory
        elif self.device_memory is not None:
            room, held = self.device_memory - _resident_bytes(model), weakref.ref(tiers)
            state.room = lambda _: room - (found.resident_bytes() if (found := held()) else 0)


def tiers_of(model: nn.Module) -> Tiers | None:
    streamed: list[Any] = [each for each in model.parameters() if type(each) is StreamedTensor]
    return streamed[0].streamed_storage.tiers if streamed else None


def adopt_tiers(model: nn.Module, state: ModelState) -> None:
    """An earlier `fit` may have streamed the model, and left resident copies."""
    state.tiers = tiers_of(model)
    if state.tiers is not None:
        state.tiers.evict()
        state.tiers.state = state
        for step in {each.step for each in state.tiers.storages} - {None}:  # an update that had no room
            step.graph.budget.members[0] = state
        state.tiers.resident_limit = None
        state.planner.asks_for_residency = state.budget.is_free_memory()


def stream_if_nothing_else_fits(model: nn.Module, state: ModelState, host_memory: int | None) -> None:
    """For a model that is on a GPU at its first step, with no room for its gradients or for Adam's state."""
    parameters = list(model.parameters())
    devices = {each.device for each in (*parameters, *model.buffers())}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return
    there = sum(each.nbytes for each in parameters)
    most = _MOST_UNASKED * (free_memory(device) + there + state.gradient_bytes())
    if sum(map(_footprint, parameters)) <= most:
        return
    if sum(_footprint(each, 0) for each in parameters) > most or _has_new_adam(parameters):
        placement = Placement.choose(model, device, None, host_memory, None)
        del parameters
        placement.apply(model, state)
        adopt_tiers(model, state)
        torch.cuda.empty_cache()


def _has_new_adam(parameters: list[nn.Parameter]) -> bool:
    """Nothing leads from a parameter to its optimizer, and another kind may have far less state."""
    own = set(map(id, parameters))
    adams = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Adam))
    groups = (group for adam in adams if not adam.state for group in adam.param_groups)
    return any(id(each) in own for group in groups for each in group["params"])


def memory_by_place(model: nn.Module, tiers: Tiers) -> dict[str, dict[str, int]]:
    """The optimizer's state of weights that are not streamed is the optimizer's own, and is left out."""
    places = tiers.bytes_by_place()
    for each in model.parameters():
        if type(each) is not StreamedTensor:
            places["device"].update(
                {Kind.WEIGHT: each.nbytes, Kind.GRADIENT: each.nbytes * each.requires_grad}
            )
    return {
        place: {
            "weights": sizes[Kind.WEIGHT] + sizes[Kind.FROZEN_WEIGHT],
            "gradients": sizes[Kind.GRADIENT],
            "optimizer state": sizes[Kind.STATE],
        }
        for place, sizes in places.items()
    }


def _resident_bytes(model: nn.Module) -> int:
    """On a CPU no allocator tells."""
    parameters = (each for each in model.parameters() if type(each) is not StreamedTensor)
    return sum(map(_footprint, parameters)) + sum(each.nbytes for each in model.buffers())


def _require_room_without_disk(model: nn.Module, device_memory: int) -> None:
    if (resident := _resident_bytes(model)) >= device_memory:
        raise OutOfMemoryError(
            f"CPU out of memory. Weights, gradients and Adam's state alone take {size_text(resident)}, and "
            f"device_memory is {size_text(device_memory)}. Try disk=, which streaming on a CPU needs",
            BUDGET_NOT_MET,
        )


def _streamable(model: nn.Module, device: torch.device) -> list[nn.Parameter]:
    """Not a parameter of another class, one of a recurrent layer, or one that shares its memory."""
    fixed = {
        id(each) for part in model.modules() if isinstance(part, nn.RNNBase) for each in part.parameters()
    }
    tensors = [
        each
        for each in (*model.parameters(), *model.buffers())
        if type(each) in (nn.Parameter, Tensor) and is_plain(each) and each.numel() > 1
    ]
    tensors.sort(key=_address)
    owners = Counter(map(storage_id, tensors))
    ends = itertools.accumulate((_address(each) + meta_of(each).nbytes for each in tensors), max)
    for earlier, later, end in zip(tensors, tensors[1:], ends, strict=False):
        if _address(later) < end:
            fixed |= {id(earlier), id(later)}
    for each in tensors:  # a tensor that does not move keeps its aliases, such as those of a `state_dict()`
        if each.device == device and holders_of_storage(storage_id(each)) > owners[storage_id(each)]:
            fixed.add(id(each))
    own = {id(each) for each in tensors if meta_of(each).is_dense() and each.is_floating_point()} - fixed
    return [each for each in model.parameters() if id(each) in own and type(each) is nn.Parameter]


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize)


def _checked_device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise GraphoptError(f"device: {error}") from None
    if device.type not in ("cpu", "cuda"):
        raise GraphoptError(f'device: {device} is neither "cuda" nor "cpu"')
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise GraphoptError(f"device: there is no GPU {device} here")
    return with_index(device)


def _checked_folder(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike) or not (folder := Path(given).expanduser()).is_dir():
        raise GraphoptError(f"disk: {given!r} is not a folder")
    return folder.absolute()


def _loaded_state(parameter: Any, state: Any) -> Tensor | None:
    if type(parameter) is not StreamedTensor or state.shape != parameter.shape or state.numel() <= 1:
        return None
    if type(state) is StreamedTensor and (state.dtype, state.device) == (parameter.dtype, parameter.device):
        return state
    data = state.on_host() if type(state) is StreamedTensor else state
    return streamed_copy(parameter.streamed_storage.tiers, data, meta_of(parameter), Kind.STATE)


@functools.cache
def _install() -> None:
    optimizers.allow_foreach_ops(StreamedTensor)
    optimizers.before_loading_state(_loaded_state)
