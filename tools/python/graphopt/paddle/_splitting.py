"""`split`: a layer that runs another through a pipeline of the user's."""

import tempfile
from pathlib import Path
from typing import Any

import paddle

from graphopt._core.executable import rewrite_text
from graphopt.paddle._run.pairs import SplitPair
from graphopt.paddle._trace.calls import Call, Trace


class SplitLayer(paddle.nn.Layer):
    """Runs `layer` as a split pair, with its nested arguments and results. Make one with `split`."""

    def __init__(self, layer: paddle.nn.Layer, passes: str) -> None:
        super().__init__()
        self.layer, self._passes = layer, passes
        self.reports: list[dict[str, Any]] = []
        """One for each time that the layer was traced."""
        self._variants: dict[str, tuple[SplitPair, Trace]] = {}
        self._last: tuple[SplitPair, tuple[str, str]] | None = None  # and what it was made from

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.layer, args, kwargs)
        key = call.key()
        pair, trace = self._variants.get(key) or self._rewrite(call)
        if trace.can_be_reused:
            self._variants[key] = pair, trace
        return call.run(pair, trace)

    def _rewrite(self, call: Call) -> tuple[SplitPair, Trace]:
        trace = call.trace(self.layer)
        middle = f"{self._passes}," if self._passes else ""
        pipeline = f"backward{{train=false}},{middle}split" if call.differentiates else "split"
        if self._last and self._last[1] == (trace.text, pipeline):
            self.reports.append(self.reports[-1])
            return self._last[0], trace
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "step.json")
            self.reports.append(rewrite_text(trace.text, pipeline, target=path)[1])
            pair = SplitPair(path.with_suffix(".manifest.json"), self.layer, trace.tensors)
        self._last = pair, (trace.text, pipeline)
        return pair, trace


def split(layer: paddle.nn.Layer, passes: str = "auto-recompute") -> SplitLayer:
    """A layer that runs `layer` through `backward`, then `passes`, then `split`.

    It is traced at the first call, and again whenever shapes, plain arguments or the layer itself change.
    """
    return SplitLayer(layer, passes)
