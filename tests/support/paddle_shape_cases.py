"""Small functions that call ops which have a shape rule, but no lowering in the runtime."""

import paddle
from paddle.nn import functional as fn

from paddle_op_cases import IMAGE, LINE, VOLUME, M, each, fixed, joined, listed, ops, positions

SQUARES = (3, 4, 4)


def definite(a):
    return a @ a.transpose([0, 2, 1]) + paddle.eye(4)


def parts(z):
    return joined(z.real(), z.imag(), paddle.angle(z), z.abs())


def boxes():
    corners = paddle.assign([[0.0, 0, 3, 3], [1, 1, 4, 3], [0, 1, 2, 4]]).astype("float32")
    return corners, listed(2, 1).astype("int32")


def unpooled(a):
    pooled, places = fn.max_pool2d(a[..., :4], 2, return_mask=True)
    return fn.max_unpool2d(pooled, places, 2)


# Each is a function, and the shapes of its random arguments. These are also differentiated.
WITH_GRADIENTS = {
    **each(paddle, "digamma erfinv lgamma i0 i0e i1 i1e stanh", lambda a: fn.sigmoid(a) * 0.9),
    "other pairs": (lambda a, b: paddle.fmax(a, b) + paddle.fmin(a, b) + paddle.heaviside(a, b), M, (7,)),
    "complex": (lambda a, b: parts(paddle.complex(a, b)), M, (7,)),
    "running extremes": (lambda a: joined(paddle.cummax(a, 1)[0], paddle.logcumsumexp(a, 0)), M),
    "order statistics": (
        lambda a: joined(paddle.kthvalue(a, 2, 1)[0], paddle.mode(a, 2, True)[0], paddle.nanmedian(a, 1)),
        IMAGE,
    ),
    "spread": (lambda a: joined(a.var(1), a.std([0, 2]), paddle.dist(a, a * a)), IMAGE),
    "kron": (paddle.kron, M, (2, 3, 2)),
    "cross": (lambda a, b: paddle.cross(a, b, 1), (5, 3), (5, 3)),
    "crop": (lambda a: paddle.crop(a, [2, -1], [1, 2]), M),
    "multi_dot": (lambda *factors: paddle.linalg.multi_dot(factors), M, (7, 3), (3, 2)),
    "bilinear product": (fn.bilinear, M, (5, 3), (4, 7, 3), (1, 4)),
    "multiplex": (lambda a, b: paddle.multiplex([a, b], positions(a[:, :1], 2).astype("int32")), M, M),
    "inverses": (
        lambda a: joined(
            *(f(definite(a)) for f in (paddle.inverse, paddle.linalg.det, paddle.linalg.cholesky))
        ),
        SQUARES,
    ),
    "solvers": (
        lambda a, b: joined(
            paddle.linalg.solve(definite(a), b),
            paddle.linalg.triangular_solve(definite(a), b),
            paddle.linalg.cholesky_solve(b, definite(a)),
        ),
        SQUARES,
        (3, 4, 2),
    ),
    "eigh": (
        lambda a: joined(*paddle.linalg.eigh(definite(a)), paddle.linalg.eigvalsh(definite(a))),
        SQUARES,
    ),
    "svd": (
        lambda a: joined(*paddle.linalg.svd(a), *paddle.linalg.qr(a), paddle.linalg.svdvals(a)),
        (3, 6, 4),
    ),
    "fourier": (lambda a: joined(paddle.fft.irfft(paddle.fft.rfft(a)), paddle.fft.fft(a).real()), LINE),
    "frames": (
        lambda a: joined(
            paddle.signal.overlap_add(paddle.signal.frame(a, 4, 2), 3),
            paddle.signal.overlap_add(paddle.signal.frame(a.T, 4, 2, 0), 3, 0),
        ),
        LINE,
    ),
    "other pools": (
        lambda a: joined(
            fn.lp_pool2d(a, 2.0, 2), unpooled(a), fn.maxout(a, 2), fn.fractional_max_pool2d(a, [3, 2])
        ),
        IMAGE,
    ),
    "pool3d with places": (lambda a: fn.max_pool3d(a, 2, return_mask=True)[0], VOLUME),
    "pool with ceil_mode": (lambda a: fn.max_pool2d(a, 3, 2, 1, return_mask=True, ceil_mode=True)[0], IMAGE),
    "transposed to a size": (
        lambda a, w: joined(
            fn.conv2d_transpose(a, w, stride=2, output_size=[14, 11]),
            fn.conv2d_transpose(a, w, stride=2, padding="SAME"),
        ),
        IMAGE,
        (4, 3, 3, 2),
    ),
    "affine_grid": (lambda a: fn.affine_grid(a, [4, 3, 6, 5]), (4, 2, 3)),
    "temporal_shift": (lambda a: fn.temporal_shift(a, 2), IMAGE),
    "boxes": (
        lambda a: joined(
            paddle.vision.ops.roi_align(a, *boxes(), (2, 3)),
            paddle.vision.ops.roi_pool(a, *boxes(), 2),
            paddle.vision.ops.psroi_pool(a, *boxes(), (1, 2)),
        ),
        IMAGE,
    ),
    "deformable": (paddle.vision.ops.deform_conv2d, IMAGE, (2, 12, 4, 4), (3, 4, 3, 2)),
    "random activations": (lambda a: fn.rrelu(a) + fn.gumbel_softmax(a) + fn.dropout(a), M),
    "log_loss": (lambda a: fn.log_loss(fn.sigmoid(a), fixed(a)), (5, 1)),
    "messages": (
        lambda a: joined(
            paddle.geometric.send_u_recv(a, listed(0, 1, 2), listed(1, 1, 0), "mean", 3),
            paddle.geometric.send_ue_recv(a, a[:3], listed(0, 1, 2), listed(1, 1, 0)),
            paddle.geometric.send_uv(a, a, listed(0, 1, 2), listed(1, 1, 0)),
        ),
        M,
    ),
    "counts in a tensor": (lambda a: paddle.repeat_interleave(a, listed(1, 2, 0, 3, 1), 0), M),
}
FORWARD_ONLY = {
    "lu": (
        lambda a: joined(*paddle.linalg.lu_unpack(*paddle.linalg.lu(a))),
        (3, 6, 4),
    ),
    "full factors": (
        lambda a: joined(*paddle.linalg.svd(a, True), *paddle.linalg.qr(a, "complete")),
        (3, 6, 4),
    ),
    "sizes from sizes": (
        lambda a: joined(
            fn.interpolate(a, (paddle.shape(a)[2:].astype("float32") * 1.5).ceil().astype("int32")),
            a[:, :, : paddle.shape(a)[2] // 2 + paddle.shape(a)[3] % 2],
            paddle.zeros([paddle.maximum(paddle.shape(a)[1], paddle.shape(a)[2]), paddle.shape(a).prod()]),
            paddle.arange(paddle.shape(a)[2], 0, -2),
            paddle.arange(0, paddle.shape(a)[2].astype("float32"), 0.7, "float32"),
        ),
        IMAGE,
    ),
    "searches": (lambda a: joined(paddle.searchsorted(a[0].sort(), a), paddle.multinomial(a * a, 3)), M),
    "views": (lambda a: joined(ops.as_real(ops.as_complex(a[:, :4].reshape([5, 2, 2])))), M),
}

# They have no kernel for a CPU, or need LoD tensors.
NOT_RUN = {
    "cvm": (lambda a, b: ops.cvm(a, b, False), M, (5, 2)),
    "correlation": (lambda a: ops.correlation(a, a, 4, 3, 4, 2, 2, 1), (2, 3, 17, 19)),
    "rank_attention": (lambda a, w: ops.rank_attention(a, a.astype("int32"), w, 3, 0), M, (63, 11)),
    "several labels": (
        lambda a, w: ops.c_softmax_with_multi_label_cross_entropy(
            a, w.astype("int64"), w, -1, False, 0, 0, 1
        ),
        M,
        (5, 3),
    ),
    "hsigmoid_loss": (lambda a, w: fn.hsigmoid_loss(a, a[:, :1].astype("int64"), 11, w), M, (10, 7)),
}

# Their sizes depend on the data. With an argument of distinct positive numbers, they are at their largest.
BOUNDED = {
    "mask": lambda a: a[a > 0].tanh(),
    "masked rows": lambda a: a[a[:, 0] > 0].tile([1, 2]).reshape([-1, 2, 7]).flatten(),
    "rows by their count": lambda a: (lambda rows: rows.reshape([paddle.shape(rows)[0], -1, 1]))(
        a[a[:, 0] > 0]
    ),
    "masked_select": lambda a: paddle.masked_select(a, a[:1] > 0),
    "nonzero": paddle.nonzero,
    "unique": lambda a: paddle.unique(a),
    "slice by data": lambda a: a[:, : (a[0] > 0).astype("int64").sum()],
}
