"""Small models with the features that make rewriting go wrong, judged by stock Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from pir import Pir
from stock_paddle import assert_same_bits, train

WIDTH = 32


def in_place(self, x):
    h = self.linear(x) * 1.5
    h = paddle.static.setitem(h, (slice(None), 0), 1.0)
    return paddle.tanh(h)


def control_flow(self, x):
    h = paddle.tanh(F.gelu(self.linear(x)))
    return paddle.static.nn.cond(h.mean() > 0, lambda: paddle.sin(h), lambda: h * h) + x


def split_and_concat(self, x):
    a, b = paddle.split(self.linear(x), 2, axis=1)
    joined = paddle.concat([a, b], axis=1)
    return joined.tanh() * paddle.concat(
        [F.sigmoid(b), paddle.reshape(a, [-1, 4, 4]).tanh().flatten(1)], axis=1
    )


def stacked_products(self, x):
    h = self.linear(x)
    product = paddle.einsum("bi,bi->bi", h, x)
    return paddle.stack([product, F.relu(h), paddle.exp(-h * h)]).sum(0).tanh()


def selection(self, x):
    h = self.linear(x)
    return h.tanh() * paddle.topk(h.tanh(), 3)[0].mean(1, keepdim=True)


def noise(self, x):
    h = self.linear(x) + paddle.randn([1, WIDTH])
    return F.dropout(F.rrelu(h), 0.3, axis=1).tanh()


BLOCKS = {
    "in_place": in_place,
    "control_flow": control_flow,
    "split_and_concat": split_and_concat,
    "stacked_products": stacked_products,
    "selection": selection,
    "noise": noise,
    "batch_norm": lambda self, x: F.relu(self.norm(self.linear(x))) + x,
    "stored_statistics": lambda self, x: F.gelu(self.frozen_norm(self.linear(x))),
    "dropout": lambda self, x: F.dropout(F.gelu(self.linear(x)), 0.3),
    "dropout_downscaled": lambda self, x: F.dropout(self.linear(x), 0.3, mode="downscale_in_infer").tanh(),
    "tied_weights": lambda self, x: self.linear(self.linear(x).tanh()).tanh(),
    "lstm": lambda self, x: self.lstm(F.gelu(self.linear(x)).unsqueeze(1))[0].squeeze(1) + x,
    "casts": lambda self, x: (
        paddle.matmul(x.astype("float64"), self.linear.weight.astype("float64")).sin().astype("float32")
    ),
}


class Block(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1D(WIDTH)
        self.frozen_norm = nn.BatchNorm1D(WIDTH, use_global_stats=True)
        if kind == "lstm":
            self.lstm = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return BLOCKS[self.kind](self, x)


def save(tmp_path, kind, batch=256):
    paddle.seed(0)
    layer = nn.Sequential(*(Block(kind) for _ in range(6)))
    optimizer = paddle.optimizer.Momentum(0.05, parameters=layer.parameters())
    inputs = [InputSpec([batch, WIDTH], name="x")]
    return graphopt.paddle.save(tmp_path / "model", layer, lambda y: (y * y).mean(), optimizer, inputs)


def batches(sizes=(256, 256, 256)):
    return [
        {"x": np.random.default_rng(step).standard_normal((size, WIDTH))} for step, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("kind", BLOCKS)
def test_results_keep_their_bits(tmp_path, kind):
    path = save(tmp_path, kind)
    expected = train(path, tmp_path / "model", batches())
    for passes in [
        "recompute{every=3}",
        "recompute{segments=Sequential}",
        "auto-recompute{max_overhead=100%}",
        "offload{target=cpu}",
        "fit",
        "recompute{every=2},auto-recompute{policy=fusion aggressive},offload{target=cpu prefetch=0}",
    ]:
        assert graphopt.rewrite(path, tmp_path / "out.json", passes)["passes"][0]["changed"], passes
        assert graphopt.verify(path, tmp_path / "out.json")["verdict"] == "proved", passes
        for in_order in (True, False):
            assert_same_bits(train(tmp_path / "out.json", tmp_path / "model", batches(), in_order), expected)


def test_a_plan_made_at_one_batch_size_is_right_at_any(tmp_path):
    path = save(tmp_path, "split_and_concat", batch=None)
    with pytest.raises(graphopt.GraphoptError, match="--dim batch="):
        graphopt.rewrite(path, tmp_path / "out.json", "recompute")
    report = graphopt.rewrite(
        path, tmp_path / "out.json", "recompute,offload{target=cpu}", dims={"batch": 256}
    )
    assert all(entry["changed"] for entry in report["passes"])
    feeds = batches([7, 300])
    assert_same_bits(
        train(tmp_path / "out.json", tmp_path / "model", feeds), train(path, tmp_path / "model", feeds)
    )
    fixed = graphopt.stats(save(tmp_path / "fixed", "split_and_concat"))
    assert report["before"]["peak_bytes"] == pytest.approx(fixed["peak_bytes"], rel=0.05)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("p", [0.1, 0.7, 1.0])
def test_dropout_is_rebuilt_from_its_mask_bit_for_bit(tmp_path, p, mode, dtype):
    """The proof takes this identity on trust, so it is tried on signed zeros, infinities and NaN too."""

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.w = self.create_parameter([4096], dtype=dtype)

        def forward(self, x):
            return paddle._C_ops.dropout(x, None, p, False, mode, 0, False)[0] * self.w

    layer = Net()
    path = graphopt.paddle.save(
        tmp_path / "model",
        layer,
        paddle.sum,
        paddle.optimizer.SGD(parameters=layer.parameters()),
        [InputSpec([4096], dtype, "x")],
    )
    graphopt.rewrite(path, tmp_path / "out.json", "recompute{segments=Net}")
    program = Pir(tmp_path / "out.json")
    (fetch,) = program.find("fetch")
    for column, op in enumerate([*program.find("dropout"), *program.find("dropout_grad", clone=True)], 1):
        name = [
            {"AT": {"#": "0.a_str", "D": op["#"]}, "N": "name"},
            {"AT": {"#": "0.a_i32", "D": column}, "N": "col"},
        ]
        program.ops.append(
            fetch | {"A": name, "I": [{"%": op["O"][0]["%"]}], "O": [op["O"][0] | {"%": 9000 + column}]}
        )
    x = np.random.default_rng(0).standard_normal(4096)
    x[:700] = np.tile([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -3e38], 100)
    results = graphopt.paddle.load(program.write(tmp_path / "probe.json"), tmp_path / "model").step(x=x)
    assert results["1.dropout"].tobytes() == results["1.dropout_grad"].tobytes()


def test_seeded_dropout_replays_its_masks_and_draws_new_ones_each_step(tmp_path):
    path = save(tmp_path, "dropout")
    graphopt.rewrite(path, tmp_path / "seeded.json", "seed-dropout")
    seed = graphopt.rewrite(path, tmp_path / "out.json", "recompute{every=2 dropout=seed}")
    mask = graphopt.rewrite(path, tmp_path / "masked.json", "recompute{every=2}")
    assert seed["after"]["peak_bytes"] < mask["after"]["peak_bytes"]
    assert len(Pir(tmp_path / "out.json").find("dropout", clone=True)) == 3  # the others are checkpoints
    assert graphopt.verify(tmp_path / "seeded.json", tmp_path / "out.json")["verdict"] == "proved"
    assert graphopt.verify(path, tmp_path / "out.json")["verdict"] == "different"
    assert_same_bits(
        *(train(tmp_path / name, tmp_path / "model", batches()) for name in ("out.json", "seeded.json"))
    )

    trainer = graphopt.paddle.load(tmp_path / "out.json", tmp_path / "model")
    trainer.set_learning_rate(0)
    assert len({float(trainer.step(batches()[0])["loss"]) for _ in range(3)}) == 3


def test_a_frozen_first_layer_loses_no_gradient(tmp_path):
    layer = nn.Sequential(*(Block("dropout") for _ in range(3)))
    layer[0].linear.weight.stop_gradient = layer[0].linear.bias.stop_gradient = True
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
    path = graphopt.paddle.save(
        tmp_path / "model", layer, paddle.mean, optimizer, [InputSpec([256, WIDTH], name="x")]
    )
    assert graphopt.rewrite(path, tmp_path / "out.json", "recompute{every=2}")["passes"][0]["changed"]
    state = train(tmp_path / "out.json", tmp_path / "model", batches())
    assert [
        not np.array_equal(state[block.linear.weight.name], block.linear.weight.numpy()) for block in layer
    ] == [False, True, True]
    flags = {str(op["O"]): op["OA"] for op in Pir(tmp_path / "out.json").ops}
    assert all(flags[str(op["O"])] == op["OA"] for op in Pir(path).ops)
