"""Maps devices to relative names in a program, so that one file serves every rank's GPU."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

HOST = torch.device("cpu")


class Devices:
    """The step's own device is named by its type, as `cuda`. Further GPUs are `cuda:1` and so on."""

    def __init__(self, own: torch.device) -> None:
        self.own = with_index(own)
        self._by_name = {"cpu": HOST, own.type: self.own}

    @classmethod
    def among(cls, devices: Iterable[torch.device]) -> "Devices":
        """Takes the first device that is not the CPU as the step's own."""
        return cls(next((device for device in devices if device != HOST), HOST))

    def name(self, device: torch.device) -> str:
        device = with_index(device)
        if device not in self._by_name.values():
            count = sum(known.type == device.type for known in self._by_name.values())
            self._by_name[f"{device.type}:{count}" if count else device.type] = device
        return next(str(name) for name, known in self._by_name.items() if known == device)

    def bind(self, name: str, device: torch.device) -> None:
        """Gives a name its device, unless it has one already."""
        self._by_name.setdefault(name, device)

    def find(self, name: str) -> torch.device:
        """A GPU that holds no input is taken to be the step's own. Older files name that by its index."""
        named = torch.device(name)
        return self._by_name.get(name, self.own if named.type == self.own.type else named)

    def accelerators(self) -> list[torch.device]:
        """Those of the step's own type that have been named, its own first."""
        return [device for device in self._by_name.values() if device.type == self.own.type]

    def placement(self, device: torch.device) -> dict[str, int]:
        """The keys that say where a value of a program is."""
        if device.type != self.own.type:
            return {"on_host": True} if device == HOST else {}
        number = self.name(device).partition(":")[2]
        return {"gpu": int(number)} if number else {}

    def name_of_placement(self, value: Mapping[str, Any]) -> str:
        if value.get("on_host"):
            return "cpu"
        return f"{self.own.type}:{int(value['gpu'])}" if value.get("gpu") else str(self.own.type)

    def gpu_model(self) -> str | None:
        """The model of the step's GPU, if that is a real one."""
        is_present = self.own.type == "cuda" and self.own.index < torch.cuda.device_count()
        return str(torch.cuda.get_device_name(self.own)) if is_present else None


def with_index(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return HOST if device.type == "cpu" else device
