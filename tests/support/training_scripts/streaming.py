"""Streams the weights of a script's models, which are too small to need it."""

import tempfile
from collections.abc import Mapping
from typing import Any
from unittest import mock

from torch import nn

import graphopt.torch
from graphopt.torch import _placement
from training_scripts.judge import judge
from training_scripts.outcomes import Outcome
from training_scripts.script import Script

DEVICE_MEMORY = 2**30


def judge_maybe_streamed(script: Script, options: Mapping[str, Any]) -> Outcome:
    """With the option `streamed`, all weights are. For an odd seed the smallest trained ones stay."""

    def fit(model: nn.Module, streamed: bool = False, **given: Any) -> nn.Module:
        if not streamed:
            return graphopt.torch.fit(model, **given)
        small = script.seed % 2 * sorted(each.nbytes for each in model.parameters())[0]
        with mock.patch.multiple(
            _placement, _MOST_WITHOUT_STREAMING=0, _RESIDENT_SHARE=0, _SMALL_SHARE=small / DEVICE_MEMORY
        ):
            return graphopt.torch.fit(model, device_memory=DEVICE_MEMORY, disk=tempfile.gettempdir(), **given)

    return judge(script, options, fit)
