"""Small functions that between them call every op of Paddle's that the runtime has a lowering for."""

import numpy as np
import paddle
from paddle.nn import functional as fn

M, IMAGE, LINE, VOLUME = (5, 7), (2, 4, 6, 5), (2, 4, 9), (2, 2, 4, 5, 3)
ops = paddle._C_ops


def program_of(function, shapes, differentiates, fetches=False):
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program):
            arguments = [paddle.static.data(f"x{i}", shape) for i, shape in enumerate(shapes)]
            for argument in arguments:
                argument.stop_gradient = not differentiates
            results = [function(*arguments)]
            if differentiates:
                results += paddle.static.gradients(fn.sigmoid(results[0]), arguments)
            for i, result in enumerate(results if fetches else []):
                ops.fetch(result, f"y{i}", i)
    finally:
        paddle.disable_static()
    return program


def positions(x, limit):
    x = x * 1
    x.stop_gradient = True
    return paddle.clip(paddle.abs(x) * limit / 2, 0, limit - 1).astype("int64")


def batch_norm(x, weight, bias):
    norm = ops.batch_norm if paddle.in_dynamic_mode() else ops.batch_norm_
    return norm(x, paddle.zeros([4]), paddle.ones([4]), weight, bias, False, 0.9, 1e-5, "NCHW", False, False)[
        0
    ]


def optimizer_step(name):
    def step(w, g):
        rate, first, second = paddle.full([1], 0.1), g * 0.5, g * g
        if name == "sgd":
            return ops.sgd_(w * 1, rate, g, None, False)[0]
        if name == "adagrad":
            return joined(*ops.adagrad_(w * 1, g, second, rate, None, 1e-3, False)[:2])
        if name == "adadelta":
            return joined(*ops.adadelta_(w * 1, g, second, w * w, rate, None, 0.9, 1e-3, False)[:3])
        if name == "rmsprop":
            return joined(
                *ops.rmsprop_(w * 1, second + 1, g, first, rate, g * 0.1, None, 1e-3, 0.9, 0.5, True, False)[
                    :3
                ]
            )
        if name == "adamax":
            return joined(
                *ops.adamax_(w * 1, g, rate, first, second, rate * 8, None, 0.9, 0.99, 1e-3, False)[:3]
            )
        if name == "lamb":
            state = (w * 1, g, rate, first, second, rate * 8, rate * 9, None, None)
            return joined(*ops.lamb_(*state, 0.1, 0.9, 0.99, 1e-3, False, False)[:5])
        if name == "momentum":
            return ops.momentum_(w * 1, g, first, rate, None, 0.9, True, "l2_decay", 0.1, False, 1.0)[0]
        state = (
            w * 1,
            g,
            rate,
            first,
            second,
            None,
            paddle.full([1], 0.81),
            paddle.full([1], 0.98),
            None,
            None,
        )
        decay = (1.0, 0.1, True) if name == "adamw" else ()
        return getattr(ops, f"{name}_")(*state, 0.9, 0.99, 1e-3, *decay, False, 1000, False, False, False)[0]

    return step


def joined(*tensors):
    return paddle.concat([tensor.reshape([-1]).astype("float32") for tensor in tensors])


def fixed(x):
    x = x * 1
    x.stop_gradient = True
    return x


def listed(*numbers):
    return paddle.assign(np.array(numbers))


def recurrent(mode, gates, lengths=False):
    """Two layers in two directions, over 5 steps of a batch of 3."""

    def run(x, h, *weights):
        # Paddle's gradient takes a short sequence to start backwards from zeros, whatever its state is.
        h = h * (0 if lengths else 1)
        state = [h, h * 0.5] if mode == "LSTM" else [h]
        if paddle.in_dynamic_mode():
            dropout_state = paddle.empty([0], "uint8")
        else:
            dropout_state = paddle.static.data("state", [1], "uint8")
        ends = listed(5, 2, 4).astype("int32") if lengths else None
        output, _, last = ops.rnn(
            x, state, [w * 0.5 for w in weights], ends, dropout_state, 0.0, True, 6, 4, 2, mode, 0, False
        )[:3]
        return joined(output, *last)

    weights = [shape for width in (6, 6, 8, 8) for shape in ((4 * gates, width), (4 * gates, 4))]
    return run, (5, 3, 6), (4, 3, 4), *weights, *[(4 * gates,)] * 8


def assigned(a, b):
    a = a * 1
    for index, value in (
        ((slice(1, None, 2), 3), b[:2]),
        (0, b),
        ((slice(None), slice(None, None, -3)), b[:3]),
    ):
        if paddle.in_dynamic_mode():
            a[index] = value
        else:
            a = paddle.static.setitem(a, index, value)
    return a


def filled(a):
    a = a * 1
    if not paddle.in_dynamic_mode():
        return paddle.static.setitem(a, (slice(1, 3), 2), 2.5)
    a[1:3, 2] = 2.5
    return a


def ctc(a):
    """With a repeated class, a label that is empty, one that is too long, and frames that are padding."""
    labels = listed([1, 1, 3], [2, 0, 0], [4, 2, 1], [3, 3, 3]).astype("int32")
    return joined(
        *(
            fn.ctc_loss(a, labels, listed(7, 5, 3, 4), listed(3, 0, 2, 3), 0, "none", norm_by_times=by_frames)
            / 9
            for by_frames in (False, True)
        )
    )


def each(module, names, prepare=lambda a: a * 3):
    return {name: (lambda a, name=name: getattr(module, name)(prepare(a)), M) for name in names.split()}


def interpolations(mode, shape, data_format, **options):
    def run(a):
        sizes = [size + 3 - 5 * (i % 2) for i, size in enumerate(shape[2:])]
        forms = [{"size": sizes}, {"scale_factor": 1.7}, {"scale_factor": 2}]
        if mode != "nearest":
            forms.append({"size": sizes, "align_corners": True})
        return joined(
            *(fn.interpolate(a, mode=mode, data_format=data_format, **form, **options) for form in forms)
        )

    return run, shape


# Each is a function, and the shapes of its random arguments. These are also differentiated.
WITH_GRADIENTS = {
    "arithmetic": (lambda a, b: (a + b) * b - b, M, (7,)),
    "activations": (lambda a: fn.relu(a) + paddle.tanh(a) + fn.sigmoid(a) + fn.gelu(a) + fn.gelu(a, True), M),
    "scale": (lambda a: paddle.scale(a, 2.5, 1, bias_after_scale=False), M),
    "shapes": (lambda a: a.reshape([7, 1, 5]).squeeze(1).unsqueeze(0).transpose([2, 0, 1]).flatten(1), M),
    "reductions": (lambda a: a.sum(1) + a.mean([1, 3], keepdim=True).sum() / 9, IMAGE),
    "matmul": (lambda a, b: paddle.matmul(a, b, transpose_y=True), (3, *M), (4, 7)),
    "conv": (lambda a, w: fn.conv2d(a, w, stride=2, padding=1), IMAGE, (3, 4, 3, 2)),
    "depthwise": (
        lambda a, w: ops.depthwise_conv2d(a, w, [1, 1], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW"),
        IMAGE,
        (4, 1, 3, 3),
    ),
    "pool": (lambda a: fn.max_pool2d(a, 2) + fn.avg_pool2d(a, 2), IMAGE),
    "batch_norm": (batch_norm, IMAGE, (4,), (4,)),
    "layer_norm": (lambda a, w, b: fn.layer_norm(a, 7, w, b), M, (7,), (7,)),
    "softmax": (lambda a: fn.softmax(a, 0), M),
    "cross_entropy": (lambda a: fn.cross_entropy(a, positions(a.sum(1), 7), reduction="none"), M),
    "dropout": (lambda a: fn.dropout(a, 0.25, training=False, mode="downscale_in_infer"), M),
    "embedding": (lambda w: fn.embedding(positions(w, 5), w, padding_idx=2), M),
    **each(
        paddle,
        "abs square exp expm1 erf sin cos tan atan sinh cosh asinh floor ceil trunc round",
        lambda a: a,
    ),
    **each(paddle, "sqrt rsqrt reciprocal log log1p log2 log10 acosh", lambda a: a * a + 1.1),
    **each(paddle, "asin acos atanh logit", fn.sigmoid),
    **each(
        fn,
        "relu6 leaky_relu thresholded_relu elu celu selu log_sigmoid hardsigmoid silu swish hardswish mish",
    ),
    **each(
        fn,
        "softplus softsign hardtanh hardshrink softshrink tanhshrink log_softmax swiglu",
        lambda a: a[:, 1:] * 3,
    ),
    "swiglu of two": (fn.swiglu, M, M),
    "prelu": (lambda a, w, v: fn.prelu(a, w) + fn.prelu(a, v), IMAGE, (4,), (1,)),
    "pow": (
        lambda a, b: (
            paddle.pow(a, 2)
            + paddle.pow(a, 3.0)
            + paddle.pow(a * a + 1, 0.3)
            + (a * a + 1) ** 0.3
            + (a * a + 1) ** b
        ),
        M,
        (7,),
    ),
    "divide": (lambda a, b: a / (b * b + 1) + paddle.remainder(a * 3, b) + paddle.atan2(a, a * b), M, (7,)),
    "extremes": (
        lambda a, b: paddle.maximum(a, b) + 2 * paddle.minimum(a, b) + paddle.maximum(fn.relu(a), fn.relu(b)),
        M,
        (7,),
    ),
    "clip": (lambda a: paddle.clip(a, -0.5, 0.2) + paddle.clip(a, max=fixed(a).mean()), M),
    "where": (lambda a, b: paddle.where(a > b, a, b * 2) + ops.masked_fill(a, a < b, fixed(b[0, 0])), M, M),
    "lerp": (lambda a, b: paddle.lerp(a, b, fixed(a)), M, (7,)),
    "stack": (lambda a, b: paddle.stack([a, b, fixed(a)], 1), M, M),
    "unstack": (lambda a: joined(*paddle.unstack(a, 1)) * joined(*paddle.unbind(a)), M),
    "concat": (lambda a, b: paddle.concat([a, fixed(b), b], -1), M, (5, 2)),
    "split in parts": (lambda a: paddle.multiply(*paddle.split(a, [3, 1, 3], 1)[::2]), M),
    "slices": (lambda a: joined(a[:, 1:-2], a[1], a[::2, -1], a[::-1, 5:0:-2], a[4:2]), M),
    "assigned": (assigned, M, (7,)),
    "expand": (lambda a, b: a.expand([3, 5, 7]) * paddle.expand_as(b, fixed(a)), M, (1, 7)),
    "tile": (lambda a: joined(paddle.tile(a, [2, 1, 3]), paddle.repeat_interleave(a, 3, 1)), M),
    "flip and roll": (
        lambda a: paddle.flip(a, [0, 1]) * paddle.roll(a, [2, -9], [0, 1]) + paddle.roll(a, 3),
        M,
    ),
    "triangles": (
        lambda a: joined(paddle.triu(a, 1), paddle.tril(a, -1), paddle.diagonal(a, 1, 3, 1)),
        IMAGE,
    ),
    "diagonals": (lambda a: joined(paddle.diag(a, 1), paddle.diag(a[0], -1, 2), paddle.trace(a, 2)), M),
    "meshgrid": (lambda a: joined(*paddle.meshgrid(a[0], a[:, 0]), *paddle.broadcast_tensors([a, a[:1]])), M),
    "under a mask": (lambda a: paddle.index_put(a, (a > 0,), fixed(a[0, :1])), M),
    "frobenius_norm": (lambda a: paddle.linalg.norm(a, "fro", [1, 2]), IMAGE),
    "fold": (lambda a: fn.fold(a, [4, 4], 2), LINE),
    "gathers": (
        lambda a: joined(paddle.gather(a, listed(6, 0, 6), 1), paddle.index_select(a, listed(1, 1, 4))),
        M,
    ),
    "gather_nd": (lambda a: paddle.gather_nd(a, listed([1, 3], [0, 0], [1, -1])), IMAGE),
    "along": (
        lambda a: paddle.take_along_axis(a, positions(a, 5), 0) * paddle.index_sample(a, positions(a, 7)),
        M,
    ),
    "scatter rows": (
        lambda a, b: paddle.scatter(a, listed(3, 0), b) * paddle.scatter(a, listed(1, 1), b, False),
        M,
        (2, 7),
    ),
    "scatter_nd_add": (
        lambda a, b: paddle.scatter_nd_add(a, listed([1], [1]), b) * paddle.index_add(a, listed(4, 4), 0, b),
        M,
        (2, 7),
    ),
    "index_put": (lambda a, b: paddle.index_put(a, (listed(0, 3), listed(2, -1)), b), M, (2,)),
    "put_along_axis": (
        lambda a, b: joined(
            *(paddle.put_along_axis(a, positions(b, 5), b, 0, how) for how in ("assign", "add"))
        ),
        M,
        M,
    ),
    "topk": (
        lambda a: joined(
            paddle.topk(a, 2, 1)[0], paddle.topk(a, 3, largest=False)[0], paddle.sort(a, 2, True)
        ),
        IMAGE,
    ),
    "max": (
        lambda a: joined(a.max(1), a.min(), fn.relu(a).max(0), fn.relu(a).amax(0), a.amin([1, 2])),
        IMAGE,
    ),
    "prod": (lambda a: joined(a.prod(0), a.logsumexp(1), ops.mean_all(a), ops.squared_l2_norm(a / 9)), M),
    "p_norm": (
        lambda a: joined(*(paddle.linalg.vector_norm(a, p, 1) for p in (1, 2, 3, np.inf)), fn.normalize(a)),
        M,
    ),
    "cumsum": (lambda a: joined(a.cumsum(1), a.cumsum(), ops.cumsum(a, 0, False, True, True)), M),
    "vectors": (lambda a, b: joined(a @ b, b @ a.t(), b @ b, paddle.mv(a, b), paddle.dot(b, b)), M, (7,)),
    "addmm": (
        lambda c, a, b: joined(paddle.addmm(c, a, b, 0.5, 2), paddle.bmm(a[None], b[None])),
        (5, 3),
        M,
        (7, 3),
    ),
    "baddbmm": (lambda c, a, b: paddle.baddbmm(c, a, b, beta=0.5, alpha=2), (2, 5, 3), (2, *M), (2, 7, 3)),
    "linear_v2": (lambda a, w, b: ops.linear_v2(a, w, b, False), (2, *M), (7, 3), (3,)),
    "einsum": (
        lambda a, b: joined(paddle.einsum("bhid,bhjd->bhij", a, b), paddle.einsum("...ij,...ij->...j", a, b)),
        IMAGE,
        IMAGE,
    ),
    "lstm": recurrent("LSTM", 4),
    "lstm with lengths": recurrent("LSTM", 4, lengths=True),
    "gru": recurrent("GRU", 3, lengths=True),
    "rnn": recurrent("RNN_TANH", 1),
    "rnn with relu": recurrent("RNN_RELU", 1),
    "same padding": (lambda a, w: fn.conv2d(a, w, stride=2, padding="SAME"), IMAGE, (3, 4, 3, 2)),
    "uneven padding": (
        lambda a, w: fn.conv2d(a, w, padding=[0, 2, 1, 0], dilation=[2, 1], groups=2),
        IMAGE,
        (6, 2, 3, 2),
    ),
    "channels last": (
        lambda a, w: fn.avg_pool2d(fn.conv2d(a, w, data_format="NHWC"), 2, data_format="NHWC"),
        IMAGE,
        (3, 5, 2, 2),
    ),
    "conv1d": (lambda a, w: fn.conv1d(a, w, stride=2, padding=1), LINE, (3, 4, 3)),
    "conv3d": (lambda a, w: fn.conv3d(a, w, stride=[2, 1, 1], padding=1), VOLUME, (3, 2, 3, 2, 2)),
    "transposed": (lambda a, w: fn.conv2d_transpose(a, w, None, 2, 1, [1, 0], groups=2), IMAGE, (4, 3, 3, 2)),
    "transposed depthwise": (
        lambda a, w: ops.depthwise_conv2d_transpose(
            a, w, [2, 2], [1, 1], [], [], "EXPLICIT", 4, [1, 1], "NCHW"
        ),
        IMAGE,
        (4, 1, 3, 3),
    ),
    "transposed 3d": (lambda a, w: fn.conv3d_transpose(a, w, stride=2, padding=1), VOLUME, (2, 3, 3, 2, 3)),
    "unfold": (lambda a: fn.unfold(a, [3, 2], 2, [1, 0, 2, 1]), IMAGE),
    "padded pools": (
        lambda a: joined(
            fn.max_pool2d(a, 3, 2, "SAME"),
            fn.avg_pool2d(a, 3, 2, 1, True),
            fn.avg_pool2d(a, 3, 1, 1, exclusive=False),
        ),
        IMAGE,
    ),
    "adaptive pools": (
        lambda a: joined(
            fn.adaptive_avg_pool2d(a, [4, 2]), fn.adaptive_max_pool2d(a, 3), fn.adaptive_avg_pool2d(a, 1)
        ),
        IMAGE,
    ),
    "pool3d": (lambda a: fn.max_pool3d(a, 2) + fn.avg_pool3d(a, 2), VOLUME),
    "nearest": interpolations("nearest", IMAGE, "NCHW"),
    "linear": interpolations("linear", LINE, "NCW"),
    "bilinear": interpolations("bilinear", IMAGE, "NCHW"),
    "bilinear from corners": interpolations("bilinear", IMAGE, "NHWC", align_mode=1),
    "trilinear": interpolations("trilinear", VOLUME, "NCDHW"),
    "bicubic": interpolations("bicubic", IMAGE, "NCHW"),
    "grid_sample": (
        lambda a, grid: joined(
            *(
                fn.grid_sample(a, grid, "bilinear", border, aligns)
                for border in ("zeros", "border", "reflection")
                for aligns in (True, False)
            ),
            fn.grid_sample(a, fixed(grid), "nearest"),
        ),
        IMAGE,
        (2, 3, 4, 2),
    ),
    "pad": (lambda a: fn.pad(a, [1, 0, 0, 2], value=1.5), M),
    "pad3d": (
        lambda a: joined(
            *(fn.pad(a, [1, 2, 3, 0], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular"))
        ),
        IMAGE,
    ),
    "shuffles": (
        lambda a: fn.channel_shuffle(fn.pixel_unshuffle(fn.pixel_shuffle(a, 2) * 2, 2), 2),
        (2, 12, 3, 2),
    ),
    "group_norm": (lambda a, w, b: fn.group_norm(a, 2, 1e-5, w, b), IMAGE, (4,), (4,)),
    "instance_norm": (lambda a, w, b: fn.instance_norm(a, weight=w, bias=b), IMAGE, (4,), (4,)),
    "soft labels": (lambda a: fn.cross_entropy(a, fn.softmax(fixed(a * a)), soft_label=True), M),
    "loss of chances": (
        lambda a: ops.cross_entropy_with_softmax(
            fn.sigmoid(a), positions(a[:, :1], 7), False, False, True, -100, -1
        )[1],
        M,
    ),
    "nll_loss": (
        lambda a: joined(
            *(fn.nll_loss(a, positions(a.sum(1), 7), fixed(a[0] ** 2), 2, how) for how in ("none", "mean"))
        ),
        M,
    ),
    "binary losses": (
        lambda a, b: (
            fn.binary_cross_entropy(fn.sigmoid(a), fixed(fn.sigmoid(b)), reduction="none") * b
            + ops.sigmoid_cross_entropy_with_logits(a, fixed(fn.sigmoid(b)), None, False, -100)
        ),
        M,
        M,
    ),
    "ctc": (ctc, (7, 4, 5)),
    "distances": (lambda a, b: fn.smooth_l1_loss(a, b, "none") + fn.kl_div(a, fixed(b), "none"), M, M),
}
FORWARD_ONLY = {
    "unary": (
        lambda a: paddle.sqrt(paddle.abs(a)) * paddle.sign(a) + paddle.exp(a) + paddle.clip(a, -0.5, 0.2),
        M,
    ),
    "binary": (lambda a, b: paddle.where(a >= b, paddle.maximum(a, -b), a / b), M, M),
    "add_n": (lambda a, b: paddle.add_n([a, b, paddle.full_like(a, 3)]), M, M),
    "in_place": (lambda a, b: ops.relu_(ops.add_(a * 1, b)), M, M),
    "assign": (lambda a, b: ops.assign_out_(a, b * 1), M, M),
    "shape": (lambda a: paddle.shape(a).astype("float32") + paddle.randint(3, 4, [2]).astype("float32"), M),
    "slice": (lambda a: paddle.concat([paddle.slice(a, [1], [1], [-2]), a], 1), M),
    "split": (lambda a: paddle.split(a, [1, 3], 1)[1] + paddle.split(a, 4, 1)[2], IMAGE),
    "gather": (lambda a, b: paddle.gather(a, positions(b, 7), 1), M, (9,)),
    "scatter": (lambda a, b: paddle.scatter(a, paddle.topk(a, 3)[1], b), (9,), (3,)),
    "filled": (filled, M),
    "comparisons": (
        lambda a, b: joined(a < b, a <= b, a > b, a.floor() == b.floor(), a.floor() != b.floor()),
        M,
        (7,),
    ),
    "logic": (
        lambda a, b: joined(
            *(f(a > 0, b > 0) for f in (paddle.logical_and, paddle.logical_or, paddle.logical_xor)),
            paddle.logical_not(a > 0),
        ),
        M,
        M,
    ),
    "bits": (
        lambda a, b: joined(
            *(
                f(positions(a, 99) - 50, positions(b, 9) + 1)
                for f in (
                    paddle.bitwise_and,
                    paddle.bitwise_or,
                    paddle.bitwise_xor,
                    paddle.floor_divide,
                    paddle.remainder,
                )
            ),
            ~positions(a, 9),
        ),
        M,
        M,
    ),
    "finite": (
        lambda a: joined(*(f(paddle.log(a.round())) for f in (paddle.isnan, paddle.isinf, paddle.isfinite))),
        M,
    ),
    "positions": (
        lambda a: joined(a.argmax(1), a.argmin(), a.argsort(0), paddle.any(a > 1, 0), paddle.all(a > -1, 1)),
        M,
    ),
    "cumprod": (
        lambda a: joined(a.cumprod(1), ops.reduce_as(a, a[:1]), paddle.increment(a[0, :1] * 1, 2)),
        M,
    ),
    "constants": (
        lambda a: joined(
            paddle.arange(2, 9, 3),
            paddle.linspace(0, 1, 5),
            paddle.eye(2, 3),
            paddle.empty([0]),
            ops.empty_like(a[:0], paddle.float32, paddle.CPUPlace()),
            paddle.numel(a),
            ops.shape(a),
        ),
        M,
    ),
    "computed shapes": (
        lambda a: joined(
            paddle.full([paddle.shape(a)[0] * 0 + 1], a[0, 0]),
            paddle.arange(paddle.shape(a)[1] - 2),
            ops.share_data(a),
        ),
        M,
    ),
    "one_hot": (lambda a: fn.label_smooth(fn.one_hot(positions(a, 4), 4)), M),
    "masks": (lambda a: joined(fn.sequence_mask(positions(a, 4), 5), paddle.diag_embed(a, 1)), M),
    "norms": (lambda a: ops.clip_by_norm(a, 0.5) * ops.squared_l2_norm(a), M),
    **{
        name: (optimizer_step(name), M, M)
        for name in ("sgd", "momentum", "adam", "adamw", "adagrad", "adadelta", "rmsprop", "adamax", "lamb")
    },
}
CASES = WITH_GRADIENTS | FORWARD_ONLY

# The generators differ, so these are judged by their distributions.
RANDOM = {
    "uniform": lambda: paddle.uniform([100, 100], min=-2, max=1),
    "gaussian": lambda: paddle.normal(1.0, 2.0, [100, 100]),
    "randint": lambda: paddle.randint(-3, 4, [100, 100]),
    "bernoulli": lambda: paddle.bernoulli(paddle.full([100, 100], 0.3)),
}
