"""A Llama written as people write one for eager mode: its Python reads the batch's shape."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F


class RMSNorm(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + paddle.concat([-second, first], -1) * sin


class Block(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.before_attention, self.before_mlp = heads, RMSNorm(width), RMSNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias_attr=False) for _ in "qkvo"
        )
        self.gate, self.up = (nn.Linear(width, 3 * width, bias_attr=False) for _ in "gu")
        self.down = nn.Linear(3 * width, width, bias_attr=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        batch, length, width = x.shape
        h = self.before_attention(x)
        query, key, value = (
            part(h).reshape([batch, length, self.heads, -1]).transpose([0, 2, 1, 3])
            for part in (self.query, self.key, self.value)
        )
        scores = paddle.matmul(rotated(query, cos, sin), rotated(key, cos, sin), transpose_y=True)
        weights = F.softmax(scores * (width // self.heads) ** -0.5 + mask)
        x = x + self.out((weights @ value).transpose([0, 2, 1, 3]).reshape([batch, length, width]))
        h = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Layer):
    """Returns the loss of predicting each next token."""

    def __init__(self, words: int, width: int, depth: int, heads: int = 4) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias_attr=False)
        self.blocks, self.norm = nn.LayerList(Block(width, heads) for _ in range(depth)), RMSNorm(width)
        steps = paddle.arange(0, width // heads, 2, dtype="float32") / (width // heads)
        self.register_buffer("frequencies", 10_000.0**-steps, persistable=False)

    def forward(self, tokens: Tensor) -> Tensor:
        batch, length = tokens.shape
        angles = paddle.arange(length).astype("float32").unsqueeze(1) * self.frequencies
        angles = paddle.concat([angles, angles], -1)
        cos, sin, mask = angles.cos(), angles.sin(), paddle.full([length, length], -1e9).triu(1)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cos, sin, mask)
        logits = self.head(self.norm(x[:, :-1])).reshape([batch * (length - 1), -1])
        return F.cross_entropy(logits, tokens[:, 1:].flatten())
