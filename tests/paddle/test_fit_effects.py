"""What a fitted layer's Python does beside computing its result happens at every call, as in eager mode."""

import collections
import functools
import gc
import threading
import time
import types

import numpy as np
import paddle
import pytest
from paddle import nn

from graphopt import GraphoptError
from graphopt.paddle import fit, split
from graphopt.paddle._run.memory import allocated_memory

Pair = collections.namedtuple("Pair", "first second")
WRAPPERS = {"fit": functools.partial(fit, budget="min", effort=0.02, quiet=True), "split": split}


class Net(nn.Layer):
    def __init__(self, function=lambda net, h: h):
        paddle.seed(0)
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x, *more):
        return self.b(self.function(self, self.a(x), *more).tanh())


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


def assert_as_eager(script, wrap):
    """`script(wrap)` gives tensors."""
    found, wanted = script(wrap), script(lambda layer: layer)
    assert [type(each) for each in found] == [paddle.Tensor] * len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


def test_tensors_that_a_hook_leaves_anywhere_are_real_and_have_gradients(wrap):
    def script(wrap):
        class Slotted:
            __slots__ = ("value",)

        features, table, module, slotted, cell = [], {}, types.ModuleType("module"), Slotted(), None

        def hook(_layer, _inputs, h):
            nonlocal cell
            features.append(Pair(h, [h * 2]))
            table["key"], module.value, slotted.value, Slotted.shared, cell = (h + i for i in range(5))

        net, found = Net(), []
        net.a.register_forward_post_hook(hook)
        layer = wrap(net)
        for _ in range(2):
            y = layer(paddle.randn([3, 4]))
            left = [features[-1].first, *features[-1].second, table["key"], module.value, slotted.value]
            left += [Slotted.shared, cell]
            (y.sum() + sum(each.square().sum() for each in left)).backward()
            found += [*left, net.a.weight.grad.clone()]
        return found

    assert_as_eager(script, wrap)


def test_closures_generators_and_the_callers_arguments_are_followed(wrap):
    def script(wrap):
        generator, settings, outside = np.random.default_rng(0), {"scale": 1.0}, paddle.ones([4])

        def habit(_, h, bank, cache, part):
            h = h * settings["scale"] * float(generator.uniform()) + h[part].mean() + outside.sum()
            outside.scale_(2.0)
            bank.add_(h.detach().mean(0))
            cache.append(h)
            return h + bank * outside if isinstance(h, paddle.Tensor) else h

        layer, bank, cache, found = wrap(Net(habit)), paddle.zeros([4]), [], []
        for step in range(3):
            settings["scale"] += 1
            found.append(layer(paddle.randn([3, 4]), bank, cache, slice(step, step + 1)))
        return [*found, bank, outside, *cache]

    assert_as_eager(script, wrap)


def test_a_strided_argument_is_read_rightly_and_stays_a_view(wrap):
    def script(wrap):
        layer, base = wrap(Net(lambda _, h: h * h.mean().item())), paddle.randn([6, 4])
        y = layer(view := base[::2])
        base.scale_(2.0)
        return [y, view]

    assert_as_eager(script, wrap)


def test_a_hook_on_a_result_changes_the_gradients(wrap):
    def script(wrap):
        y = wrap(net := Net())(paddle.randn([3, 4]))
        y.register_hook(lambda gradient: 3 * gradient)
        y.sum().backward()
        return [net.a.weight.grad]

    assert_as_eager(script, wrap)


def test_the_ops_before_an_exception_have_run():
    def script(wrap):
        def habit(net, h):
            net.kept = nn.functional.dropout(h)
            raise KeyError("the layer's own")

        with pytest.raises(KeyError):
            wrap(net := Net(habit))(paddle.randn([3, 4]))
        return [net.kept, paddle.rand([2])]

    assert_as_eager(script, WRAPPERS["fit"])


def test_another_thread_stays_in_eager_mode():
    def habit(_, h):
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
        return h

    def load():
        with paddle.base.dygraph.guard():
            found.append((constant * 2).sum().item())

    constant, found = paddle.ones([3]), []
    WRAPPERS["fit"](Net(habit))(paddle.randn([3, 4]))
    assert found == [6]


WRITES = {
    "set_value": lambda net, bias: bias.set_value(bias.numpy() + 1),
    "copy_": lambda net, bias: bias.detach().copy_(bias + 1, False),
    "data": lambda net, bias: setattr(bias, "data", bias.detach() + 1),
    "op": lambda net, bias: bias.detach().scale_(2.0),
    "initializer": lambda net, bias: nn.initializer.Constant(1.0)(bias),
    "state": lambda net, bias: net.set_state_dict(net.state_dict()),
    "optimizer": lambda net, bias: paddle.optimizer.AdamW(parameters=[bias]).step(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_the_passes_is_refused(write):
    net, x = WRAPPERS["fit"](Net()), paddle.randn([3, 4])
    net(x).sum().backward()
    loss = net(x).sum()
    WRITES[write](net, net.a.bias)
    with pytest.raises(GraphoptError, match="changed in place between the forward and the backward pass"):
        loss.backward()
    assert paddle.is_grad_enabled()


def test_gradients_that_a_program_cannot_give_are_refused():
    def keeps(net, h):
        net.kept = h
        return h

    net, x = WRAPPERS["fit"](Net(keeps)), paddle.randn([3, 4])
    with pytest.raises(GraphoptError, match="leave create_graph out"):
        paddle.grad(net(x).sum(), net.parameters(), create_graph=True)
    with pytest.raises(GraphoptError, match="ask for all of them"):
        paddle.grad(net(x).sum(), [net.a.weight])
    with pytest.raises(GraphoptError, match="part of its gradient stays inside"):
        net.kept.register_hook(print)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda given: paddle.seed(1), "a new seed cannot be traced"),
        (lambda given: setattr(given[0], "data", given[1]), "was changed during the call"),
    ],
)
def test_an_effect_that_would_overtake_earlier_ops_is_refused(act, message):
    def habit(_, h):
        h = nn.functional.dropout(h) * given[0]
        act(given)
        return h

    given = [paddle.ones([4]), paddle.zeros([4])]
    with pytest.raises(GraphoptError, match=message):
        WRAPPERS["fit"](Net(habit))(paddle.randn([3, 4]))


def test_a_refused_call_leaves_the_layer_and_its_arguments_as_they_were():
    def keeps(net, h, _):
        net.kept = h
        return h

    net, given = fit(Net(keeps), 2), [paddle.ones([1])]
    net.kept = before = paddle.zeros([2])
    first = given[0]
    with pytest.raises(GraphoptError, match="no plan was found"):
        net(paddle.randn([3, 4]), given)
    assert net.kept is before and given[0] is first


def test_a_tensor_that_cannot_be_reached_is_refused():
    def hides(net, h):
        net.later = functools.partial(paddle.tanh, h)
        return h

    with pytest.raises(GraphoptError, match="keep it in a list, a dict or an attribute"):
        WRAPPERS["fit"](Net(hides))(paddle.randn([3, 4]))


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_finished_or_dropped_call_holds_no_memory(goes_back):
    net, before = fit(Net(), quiet=True), allocated_memory()
    gc.disable()
    try:
        loss = net(paddle.randn([2**16, 4])).sum()
        if goes_back:
            loss.backward()
        else:
            del loss
        deadline = time.monotonic() + 20  # Paddle frees on another thread
        while allocated_memory() > before + 2**16 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert allocated_memory() <= before + 2**16
    finally:
        gc.enable()


def test_a_write_is_not_put_off_so_that_the_old_contents_can_be_recomputed_from(wrap):
    def decay(net, h):
        with paddle.no_grad():
            net.a.bias.scale_(0.9, 0.01)
        return (h.sin().tile([1, 16]).sin().exp() @ paddle.ones([64, 4])).sin() * h

    def script(wrap):
        net = wrap(plain := Net(decay))
        return [net(paddle.ones([64, 4])) for _ in range(3)] + [plain.a.bias * 1]

    assert_as_eager(script, wrap)


def test_an_einsum_is_differentiated(wrap):
    def script(wrap):
        net = Net(lambda _, h: paddle.einsum("ij,jd->id", paddle.einsum("id,jd->ij", h, h.sin()), h))
        y = wrap(net)(paddle.arange(12.0).reshape([3, 4]) / 9)
        y.square().sum().backward()
        return [y, net.a.weight.grad]

    assert_as_eager(script, wrap)


VIEWS = {
    "reshape": lambda h: h.reshape([-1]),
    "chain": lambda h: h.T[1:3].unsqueeze(0).flatten(0, 1)[1:].squeeze(0),
    "stride": lambda h: h[:, ::2],
    "row": lambda h: h[1],
    "split": lambda h: h.split([1, 3], 1)[1],
    "chunk": lambda h: h.chunk(2, 1)[1],
    "unbind": lambda h: h.unbind(1)[2],
    "diagonal": lambda h: h.diagonal(1),
    "contiguous": lambda h: h[:, :2].contiguous(),
    "contiguous already": lambda h: h[1:].contiguous(),
    "unstack": lambda h: paddle.unstack(h[1:])[0],
    "detach": lambda h: h.detach(),
    "expand": lambda h: h.expand([1, 2, 4]),
}


@pytest.mark.parametrize("written", ["nothing", "result", "view", "argument"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_reaches_the_views_that_it_would_in_eager_mode(wrap, kind, written):
    class Viewing(Net):
        def forward(self, x, scale):
            hidden = self.a(x) + 1
            return hidden, VIEWS[kind](hidden), VIEWS[kind](scale)

    def script(wrap):
        net, scale = Viewing(), paddle.arange(8.0).reshape([2, 4])
        hidden, view, part = wrap(net)(paddle.ones([2, 4]), scale)
        if written != "nothing":
            {"result": hidden, "view": view, "argument": scale}[written].scale_(paddle.to_tensor(2.0))
        (hidden.sum() + (view * view * part).sum()).backward()
        return [net.a.weight.grad, hidden, view, scale, part]

    assert_as_eager(script, wrap)


def test_a_view_at_a_place_that_a_tensor_decides_is_refused(wrap):
    class Viewing(Net):
        def forward(self, x):
            hidden = self.a(x)
            return hidden, paddle.slice(hidden, [1], [x.sum().astype("int64") % 3], [4])

    with pytest.raises(GraphoptError, match="return a clone"):
        wrap(Viewing())(paddle.ones([2, 4]))
