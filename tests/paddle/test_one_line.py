"""`graphopt.paddle.fit` in eager mode. Paddle's own eager step and its allocator are the judges."""

import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.base import core
from paddle.static import InputSpec

import graphopt
from graphopt.paddle import fit, report
from paddle_memory import lowest_peak
from paddle_zoo import JOBS, make_job
from stock_paddle import launch_ranks


def blocks(depth=6, width=64, dropout=0.1):
    paddle.seed(0)

    def block():
        return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout))

    return nn.Sequential(*(block() for _ in range(depth)), nn.Linear(width, 4))


def gradients(layer, loss):
    paddle.seed(1)
    layer.clear_gradients(set_to_zero=False)
    value = loss()
    value.backward()
    return [value.numpy(), *(p.grad.numpy() for p in layer.parameters() if p.grad is not None)]


def assert_close(actual, expected):
    """Eager mode adds a value's gradients up in another order."""
    assert len(actual) == len(expected) > 1
    scale = max(np.abs(each).max() for each in expected[1:])
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)
    for found, wanted in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * scale)


def step_peak(layer, loss, enough=float("inf")):
    return lowest_peak(lambda: loss().backward(), enough, lambda: layer.clear_gradients(set_to_zero=False))


@pytest.mark.idle_cores
@pytest.mark.parametrize("name", JOBS)
def test_a_model_keeps_its_gradients_and_buffers_within_the_budget(name):
    plain, fitted = make_job(name, is_small=True), make_job(name, is_small=True)
    assert fit(fitted.layer, "70%", exact=True, profile=True) is fitted.layer
    assert_close(gradients(fitted.layer, fitted.loss), gradients(plain.layer, plain.loss))
    for own, other in zip(fitted.layer.parameters(), plain.layer.parameters(), strict=True):
        np.testing.assert_array_equal(own.numpy(), other.numpy())  # running statistics among them
    found = report(fitted.layer)
    assert found.verdict == "proved"
    assert found.peak_after <= found.budget
    assert 0.8 * found.peak_after <= step_peak(fitted.layer, fitted.loss, found.budget) <= found.budget


def test_training_follows_eager_mode_through_other_shapes_and_an_overflow(capsys, monkeypatch):
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")

    def train(layer):
        optimizer, losses = paddle.optimizer.AdamW(1e-2, parameters=layer.parameters()), []
        # A scaler that sees a CPU switches itself off. One that lowers its scale fails with today's NumPy.
        with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
            scaler = paddle.amp.GradScaler(init_loss_scaling=1024, decr_every_n_nan_or_inf=2)
        paddle.seed(1)
        for step, rows in enumerate([512, 512, 400, 512, 8, 512, 512]):
            loss = layer(paddle.randn([rows, 64])).square().mean()
            scaler.scale(loss * (1e38 if step == 2 else 1)).backward()
            if step % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.clear_grad()
            losses.append(loss.item())
        assert scaler.state_dict()["incr_count"] == 1  # updates since the one that was skipped
        assert np.isfinite(losses).all()
        return losses

    layer = fit(blocks(), "50%", exact=True)
    np.testing.assert_allclose(train(layer), train(blocks()), rtol=1e-5)
    assert report(layer).plans_made == 2  # 8 rows fit as they are
    assert capsys.readouterr().err.count("graphopt: peak") == 1


@pytest.mark.idle_cores
def test_tiles_go_below_what_recomputing_reaches(tmp_path):
    class Head(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 2048)

        def forward(self, x, y):
            return {"loss": nn.functional.cross_entropy(self.head(self.body(x).tanh()), y)}

    layer, x, y = Head(), paddle.randn([1024, 32]), paddle.randint(2048, shape=[1024])
    loss = lambda: layer(x, y=y)["loss"]  # noqa: E731
    expected = gradients(layer, loss)
    fit(layer, "3MiB", exact=True, flags=[f"--report={tmp_path}/failed.html"])
    with pytest.raises(
        graphopt.GraphoptError, match=r'"min" or "\d+%" would do. The lowest .* at .*pd_op'
    ) as refusal:
        loss()
    assert refusal.value.status == 3
    assert "no plan was found" in (tmp_path / "failed.html").read_text()
    assert_close(gradients(fit(layer, "3MiB"), loss), expected)
    assert report(layer).verdict == "rounding"
    assert step_peak(layer, loss, 3 * 2**20) <= 3 * 2**20
    report(layer).write_html(tmp_path / "page.html")
    assert '"change":"tiled"' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_call_that_fits_needs_no_plan(budget):
    plain, layer, x = blocks(), fit(blocks(), budget), paddle.randn([8, 64])
    assert_close(*(gradients(net, lambda net=net: net(x).square().mean()) for net in (layer, plain)))
    assert (report(layer).verdict, report(layer).plans_made) == ("unchanged", 0)


def test_the_layer_is_saved_copied_and_evaluated_as_before(tmp_path):
    plain, layer, x = blocks(), fit(blocks(), "50%"), paddle.randn([512, 64])
    layer(x).mean().backward()
    assert (type(layer), layer.state_dict().keys()) == (type(plain), plain.state_dict().keys())
    assert "forward" not in vars(layer)
    twin = copy.deepcopy(layer)
    twin(x).mean().backward()
    with pytest.raises(graphopt.GraphoptError, match="a copy of a fitted one is not fitted"):
        report(twin)
    assert b"graphopt" not in pickle.dumps(layer._forward_pre_hooks)
    layer.eval(), plain.eval()
    paddle.jit.save(layer, str(tmp_path / "export"), [InputSpec([None, 64], name="x")])
    with paddle.no_grad():
        for each in (layer, paddle.jit.load(str(tmp_path / "export"))):
            np.testing.assert_allclose(each(x).numpy(), plain(x).numpy(), atol=1e-6)
    assert report(layer).plans_made == 1


def test_tensors_from_outside_the_layer_are_read_as_they_are_now():
    class Masked(nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = blocks()

        def forward(self, x):
            return masks[0] * self.net(x) + masks[1]

    masks, x = [paddle.rand([4]), paddle.rand([4])], paddle.randn([512, 64])
    plain, layer = Masked(), fit(Masked(), "50%", exact=True)
    for _ in range(2):
        assert_close(*(gradients(net, lambda net=net: net(x).square().mean()) for net in (layer, plain)))
        masks[0].scale_(3)


class Two(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.utils.weight_norm(nn.Linear(4, 4)), function
        self.register_buffer("count", paddle.zeros([4]))

    def forward(self, x, *more):
        return self.function(self, self.a(x), *more)


def writes_as_statements(layer, h):
    before = layer.b(h * 2)
    h = h + 1
    h.add_(before).scale_(0.5)
    nn.functional.relu_(h)
    total = paddle.zeros([3, 4])
    total.add_(h)
    return total


def sets_items(layer, h):
    h[:, 0] = 2.5
    h[1] = layer.b.bias
    return layer.b(h)


def writes_a_buffer(layer, h):
    layer.count.add_(paddle.ones([4]))
    layer.count = layer.count * 0.5
    return h * layer.count.clone()


def stops_gradients(layer, h):
    first, leaf = layer.b(h), h.detach()
    leaf.stop_gradient = False
    h.stop_gradient = True
    return first * h + leaf


@dataclass
class Result:
    scores: paddle.Tensor
    others: tuple


def has_unused_results(layer, h):
    return Result(h.tanh(), ((h * 0).sqrt(), layer.b(h), h.argmax(1), None))


@pytest.mark.parametrize(
    "function", [writes_as_statements, sets_items, writes_a_buffer, stops_gradients, has_unused_results]
)
def test_eager_habits_keep_their_meaning(function):
    def train(wrap):
        paddle.seed(0)
        layer = wrap(Two(function))
        optimizer = paddle.optimizer.AdamW(0.1, parameters=layer.parameters(), weight_decay=0.5)
        for _ in range(2):
            result = layer(paddle.randn([3, 4]))
            getattr(result, "scores", result).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        assert not isinstance(result, Result) or result.others[2].stop_gradient
        return {name: each.numpy() for name, each in layer.state_dict().items()}

    found, wanted = (
        train(lambda layer: fit(layer, "min", effort=0.02, quiet=True)),
        train(lambda layer: layer),
    )
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5, err_msg=name)


def test_data_in_an_array_or_an_object_is_never_stale():
    layer = fit(
        Two(lambda _, h, array, box: h * float(array.sum()) + box.shift), "min", effort=0.02, quiet=True
    )
    x, array, box = paddle.randn([3, 4]), np.zeros(2000), SimpleNamespace()
    for step in (1, 2):
        array[1000], box.shift = step, paddle.randn([4])
        np.testing.assert_allclose(
            layer(x, array, box).numpy(), (layer.a(x) * step + box.shift).numpy(), atol=1e-6
        )


def test_a_layer_that_counts_its_calls_counts_each_once():
    def counts(layer, h):
        layer.calls += 1
        return h * layer.calls

    layer, x = fit(Two(counts), "1GiB"), paddle.randn([3, 4])
    layer.calls = 0
    for step in (1, 2):
        np.testing.assert_allclose(layer(x).numpy(), step * layer.a(x).numpy(), atol=1e-6)


def test_a_write_through_a_view_is_refused():
    def writes_a_view(_, h):
        view = h.reshape([12])
        view[0] = 0
        return h

    with pytest.raises(graphopt.GraphoptError, match="shares its memory with a tensor that is read later"):
        fit(Two(writes_a_view), "min")(paddle.randn([3, 4]))


def test_a_loaded_export_is_fitted(tmp_path):
    plain, x = blocks(dropout=0), paddle.randn([512, 64])
    paddle.jit.save(plain, str(tmp_path / "export"), [InputSpec([None, 64], name="x")])
    layer = fit(paddle.jit.load(str(tmp_path / "export")), "60%", exact=True)
    found, wanted = (gradients(each, lambda each=each: each(x).square().mean()) for each in (layer, plain))
    assert_close(*([each[0], *sorted(each[1:], key=np.linalg.norm)] for each in (found, wanted)))
    assert report(layer).verdict == "proved"


def test_the_casts_of_auto_cast_are_planned(monkeypatch):
    """On a CPU `auto_cast` switches itself off, so it is set by hand, for an op that has bfloat16 there."""

    class Squares(nn.Layer):
        def __init__(self, cast):
            super().__init__()
            self.linear, self.cast = nn.Linear(64, 64), cast

        def forward(self, x):
            for _ in range(6):
                x = self.cast(self.linear(x)).transpose([0, 1]).astype("float32").tanh()
            return x.mean()

    by_hand, x = Squares(lambda y: y.astype("bfloat16")), paddle.randn([512, 64])
    layer = fit(Squares(lambda y: y), "60%", exact=True)
    layer.set_state_dict(by_hand.state_dict())
    expected, in_float32 = (gradients(each, lambda each=each: each(x)) for each in (by_hand, layer))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        core._set_amp_op_list({"transpose2"}, {"matmul", "matmul_v2", "linear_v2", "tanh"})
        monkeypatch.setattr(core._get_amp_attrs(), "_amp_dtype", "bfloat16")
        monkeypatch.setattr(core._get_amp_attrs(), "_amp_level", core.AmpLevel.O1)
        found = gradients(layer, lambda: layer(x))
        monkeypatch.undo()
    assert_close(found, expected)
    assert found[0] != in_float32[0]


def test_what_cannot_be_done_is_named():
    class Reverse(paddle.autograd.PyLayer):
        forward = staticmethod(lambda _, h: h.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    def keeps_and_reverses(layer, h):
        layer.kept = h
        return Reverse.apply(h)

    odd, x = fit(Two(keeps_and_reverses), "min"), paddle.randn([512, 64])
    with pytest.raises(graphopt.GraphoptError, match=r"cannot be traced.*call fit on the sublayers"):
        odd(paddle.randn([3, 4]))
    assert not hasattr(odd, "kept") and paddle.in_dynamic_mode()
    loss = fit(blocks(), "50%")(x).mean()
    loss.backward(retain_graph=True)
    with pytest.raises(graphopt.GraphoptError, match="cannot run twice"):
        loss.backward()
    with pytest.raises(graphopt.GraphoptError, match='for a share, give "50%"'):
        fit(blocks(), 0.5)


def train_on_ranks(rank):
    found = {}
    for name, wrap in {
        "plain": paddle.DataParallel,
        "before": lambda layer: paddle.DataParallel(fit(layer, "50%", exact=True)),
        "after": lambda layer: fit(
            paddle.DataParallel(layer, find_unused_parameters=True), "50%", exact=True
        ),
    }.items():
        layer = wrap(blocks())
        x = paddle.to_tensor(np.random.default_rng(rank).standard_normal((512, 64), "float32"))
        with layer.no_sync():
            layer(-x).square().mean().backward()
        layer(x).square().mean().backward()
        found[name] = np.concatenate([p.grad.numpy().ravel() for p in layer.parameters()])
        assert name == "plain" or report(layer).verdict == "proved"
    np.savez(f"rank{rank}", **found)


def test_data_parallel_averages_as_without_it(tmp_path):
    launch_ranks(tmp_path, 2, __file__)
    first, second = (np.load(tmp_path / f"rank{rank}.npz") for rank in range(2))
    for name in ("before", "after"):
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], first["plain"], atol=1e-6)


if __name__ == "__main__":
    dist.init_parallel_env()
    train_on_ranks(dist.get_rank())
