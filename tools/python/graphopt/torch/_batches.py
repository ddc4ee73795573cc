"""The names by which a program knows the arguments of a step."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_flatten_with_path


def name_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves, as `arg0`, `labels` or `batch.images.0`, with positional arguments first."""
    named = {f"arg{position}": value for position, value in enumerate(args)} | dict(kwargs)
    return {
        ".".join(str(step).strip("[].'") for step in path): leaf
        for path, leaf in tree_flatten_with_path(named)[0]
    }
