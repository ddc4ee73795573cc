"""`diff` of two Paddle models that differ by a layer, after which Paddle has numbered every tensor anew."""

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt.paddle

EXTRAS = {
    "Linear": lambda: nn.Linear(32, 32),
    "LayerNorm": lambda: nn.LayerNorm(32),
    "Tanh": nn.Tanh,
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(32, 2, 48, dropout=0),
}


def save(prefix, extra):
    with paddle.utils.unique_name.guard():
        block = lambda: nn.TransformerEncoderLayer(32, 2, 64, dropout=0)  # noqa: E731
        layers = [nn.Linear(8, 32), block(), *(make() for make in extra), block(), nn.Linear(32, 4)]
        net = nn.Sequential(*layers)
        optimizer = paddle.optimizer.AdamW(parameters=net.parameters())
        graphopt.paddle.save(prefix, net, lambda y: y.mean(), optimizer, [InputSpec([2, 6, 8], name="x")])
    return len(layers[2].parameters())


@pytest.mark.parametrize("name", EXTRAS)
def test_a_layer_more_or_less_shows_as_that_layer(tool, name):
    save(tool.folder / "a", [])
    parameters = save(tool.folder / "b", [EXTRAS[name]])
    for files, change in ((["a.json", "b.json"], "added"), (["b.json", "a.json"], "removed")):
        report = tool.json("diff", *files, status=1)
        assert {op["change"] for op in report["ops"]} == {change}
        assert len(report["ops"]) == abs(report["after"]["ops"]["total"] - report["before"]["ops"]["total"])
        assert sum(op["op"] == "pd_op.adamw_" for op in report["ops"]) == parameters
        assert report["ops"][0]["scope"].startswith(f"Sequential/{name}")
        assert [line.partition(":")[0] for line in report["others"]] == [
            f"{5 * parameters} inputs {change}"
        ] * (parameters > 0)
