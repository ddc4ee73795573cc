"""`split`: a layer that runs another through a pipeline of the user's."""

from typing import Any

import paddle

from graphopt.paddle._recent import Recent
from graphopt.paddle._run.pairs import Invocation, Pair, split_pair
from graphopt.paddle._trace.calls import Trace, run_traced


class SplitLayer(paddle.nn.Layer):
    """Runs `layer` as a split pair, with its nested arguments and results. Make one with `split`."""

    def __init__(self, layer: paddle.nn.Layer, passes: str) -> None:
        super().__init__()
        self.layer, self._passes = layer, passes
        self.reports: list[dict[str, Any]] = []
        """One for each program that was rewritten."""
        self._pairs = Recent[tuple[str, str], Pair]()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return self.layer(*args, **kwargs)
        return run_traced(self.layer, self.layer, args, kwargs, self._run)

    def _run(self, trace: Trace) -> list[paddle.Tensor]:
        middle = f"{self._passes}," if self._passes else ""
        pipeline = f"backward{{train=false}},{middle}split" if trace.differentiates else "split"

        def rewrite() -> Pair:
            pair, report = split_pair(trace.text, pipeline)
            self.reports.append(report)
            return pair

        return Invocation(self._pairs.get((trace.text, pipeline), rewrite), trace.tensors).start()


def split(layer: paddle.nn.Layer, passes: str = "auto-recompute") -> SplitLayer:
    """A layer that runs `layer` through `backward`, then `passes`, then `split`.

    It is traced at every call, and rewritten whenever that gives a new program.
    """
    return SplitLayer(layer, passes)
