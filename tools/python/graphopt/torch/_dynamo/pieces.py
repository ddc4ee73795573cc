"""Detects that torch.compile has split a step into several graphs, and divides a budget among them."""

from dataclasses import dataclass

from torch import fx

from graphopt._core.executable import Report
from graphopt.torch._ir.types import example_bytes, is_dense
from graphopt.torch._private import traced_graph, tree_leaves


@dataclass(frozen=True)
class Piece:
    """One of several graphs. `share` is its part of the step, or 1 if the rest has not been traced yet."""

    cause: str
    share: float = 1.0

    def explain(self, report: Report, chosen_share: float | None) -> str:
        peak = report["after"]["peak_bytes"]
        text = (
            f"{self.cause}, so this graph is planned alone, to a peak of {peak} bytes; "
            "the step's peak is at most the sum over its graphs. "
            "A budget in percent is of each graph's own peak. "
        )
        if chosen_share is not None:
            return (
                text + f"Of a budget in bytes this graph gets {chosen_share:.0%}, as the option share says."
            )
        if self.share < 1:
            return text + (
                f"Of a budget in bytes this graph gets {self.share:.0%}, "
                "its part of the forward pass's values. "
                "torch._dynamo.config.optimize_ddp = False keeps the step whole."
            )
        return text + (
            "A budget in bytes goes in full to each graph, as later ones are not traced yet: "
            "give each a fraction with the option share. A pipeline of one fit{budget=...}, with none of the "
            "options share, save and report, plans all graphs against one budget."
        )


def find_piece(gm: fx.GraphModule | None = None) -> Piece | None:
    """What the graph now being compiled is a part of, if anything. `gm` is that graph as Dynamo gave it."""
    traced = traced_graph()
    if traced is None:
        return None
    whole, is_at_a_break = traced
    if is_at_a_break:
        return Piece("the step has a graph break")
    if gm is not None and (part := _value_bytes(gm.graph)) < (total := _value_bytes(whole)):
        return Piece("DistributedDataParallel has split the step", max(part, 1) / total)
    return None


def _value_bytes(graph: fx.Graph) -> int:
    values = tree_leaves(
        [node.meta.get("example_value") for node in graph.nodes if node.op.startswith("call_")]
    )
    return sum(example_bytes(value) for value in values if is_dense(value))
