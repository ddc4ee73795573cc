"""The lines that scripts are made of. `<rows>`, `<seed>`, `<m>` and `<p>` are blanks."""

LAYERS = [
    "Residual(nn.Dropout(0.2))",
    "Residual(nn.BatchNorm1D(4 * WIDTH))",
    "Residual(nn.LayerNorm(4 * WIDTH))",
    "Residual(nn.PReLU())",
    "Residual(nn.Softmax())",
    "Residual(nn.AlphaDropout(0.1))",
    "Residual(nn.Tanh(), nn.Dropout(0.1, mode='downscale_in_infer'))",
    "nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))",
    "nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))",
    "Apply(lambda x, a: a(a(x).tanh()), nn.Linear(WIDTH, WIDTH))",
    "Apply(lambda x, a, unused: a(x), nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2))",
    "Apply(lambda x, a: x + a(x.reshape([len(x), 1, 4, 4])).flatten(1), nn.Conv2D(1, 1, 3, padding=1))",
    "Apply(lambda x, a: x + a(x.reshape([-1, 2, 8])).flatten(1), nn.GroupNorm(1, 2))",
    "Apply(lambda x, a: x + a(x.reshape([x.shape[0], 4, 4])).flatten(1), nn.MultiHeadAttention(4, 2))",
    "Apply(lambda x, a: x + a(x.reshape([-1, 4, 4]))[0].flatten(1), nn.GRU(4, 4))",
    "Apply(lambda x, a: x + a(paddle.arange(x.shape[0]) % 7), nn.Embedding(7, WIDTH))",
    "Apply(lambda x: x + F.softmax(x @ x[:8].T / 4) @ x[:8])",
]

# In a block, on its input `a` and its hidden values `h`.
HABITS = [
    # Python's state
    "h = h * SCALE",
    "h = h + config.weight",
    "h = h * table.get('scale', 1.0)",
    "self.calls += 1; h = h * (1 + 0.1 * self.calls)",
    "h = h * float(self.generator.uniform(0.5, 1.5))",
    "h = h * random.uniform(0.5, 1.5)",
    "h = h.tanh() if np.random.rand() < 0.5 else h",
    "h = h * paddle.to_tensor(self.generator.uniform(size=4 * WIDTH).astype('float32'))",
    "h = h * 2 if self.training else h",
    "h = h * 2 if isinstance(h, paddle.Tensor) else h",
    "h = h * 2 if paddle.is_tensor(a) and not h.stop_gradient else h",
    "h = h * 2 if isinstance(self.up.weight, paddle.base.framework.EagerParamBase) else h",
    # Shapes
    "h = h * (len(h) / 200)",
    "h = h + h.size / 2**14",
    "h = h + h[: h.shape[0] // 2 + 1].mean(0)",
    "h = h + h[-(h.shape[0] // 3) :].mean(0)",
    "h = h * paddle.ones([h.shape[0], 1]).cumsum(0) / h.shape[0]",
    "h = h + paddle.linspace(0, 1, h.shape[0]).unsqueeze(1)",
    "h = h + h.mean(0, keepdim=True).expand([h.shape[0], -1])",
    "h = paddle.concat([h[1:], h[:1]])",
    "h = h.tanh() if h.shape[0] > 200 else h",
    "h = h + sum(row for row in h[:2])",
    "h = h * (h[a[:, 0] > 0].shape[0] / 100)",
    "h = h + h[a[:, 0] > -1].mean(0)",
    # Draws
    "h = h + 0.1 * paddle.randn(h.shape)",
    "h = h[paddle.randperm(h.shape[0])]",
    "h = F.dropout(h, 0.3) if paddle.rand([1]) < 0.5 else h",
    # Reads
    "h = h / h.abs().max().item()",
    "h = h.tanh() if a.sum() > 0 else h",
    "see('a mean', float(h.mean()))",
    "see('a row', a[0].numpy())",
    "see('the shift', self.shift.tolist()[:2])",
    "see('the bank', float(bank.sum()))",
    # Tensors that leave
    "kept.append(h.detach().mean(0))",
    "kept.append((a.mean(), {'h': h.mean()}['h']))",
    "table['aux'] = h.square().mean()",
    "recent.append(h.mean(1).detach())",
    "box.value = h.detach().max()",
    "config.last = h.detach().sum()",
    "global last; last = h.detach().min()",
    "self.history = [*self.history[-1:], h.detach().mean()]; h = h + self.history[0]",
    "h = h if self.state is None else h + self.state; self.state = h.detach().mean(0)",
    "self.shift = 0.5 * self.shift + h.detach().mean(0); h = h + self.shift",
    # Tensors from outside
    "h = h * outside",
    "h = outside.tanh() + h",
    "h = h + bank * 2",
    "h = h + (kept[-1].mean().detach() if kept and paddle.is_tensor(kept[-1]) else 0)",
    "h = h + sum(p.square().mean() for p in self.down.parameters())",
    # Writes
    "h.scale_(0.5)",
    "h.add_(h.mean(0))",
    "F.relu_(h)",
    "t = paddle.zeros_like(h); paddle.assign(h * 2, t); h = t.sin()",
    "h[:, 0] = 1.0",
    "h[0] = self.shift",
    "t = paddle.zeros_like(h); t[:, :WIDTH] = a; h = h + t * 2",
    "t = paddle.ones_like(h); t.add_(h); t.scale_(0.5); h = t.sin()",
    "t = h.clone(); h.scale_(2.0); h = h + t",
    "t = h.astype('float32'); h.scale_(2.0); h = h + t",
    "t = h.contiguous(); t[0] = 0.0",
    "t = F.dropout(h, 0.0); t.scale_(2.0)",
    "bank.add_(0.1 * h.detach().mean(0))",
    "h = h + bank; bank[:4] = a.detach()[0, :4]; h = h + bank",
    "bank.scale_(0.5, 0.1); h = h + bank.sum() / 64",
    "self.shift.add_(0.1 * h.detach().mean(0)); h = h + self.shift",
    "paddle.assign(self.shift * 0.9, self.shift); h = h + self.shift",
    "with paddle.no_grad(): self.up.bias.scale_(0.9, 0.01)",
    # Gradients
    "with paddle.no_grad(): t = self.up(a).tanh()\nh = h * t",
    "h = h * h.detach().tanh()",
    "t = h.tanh(); t.stop_gradient = True; h = h * t",
    "h = h + (h.round() - h).detach() * 0",
]

# These end a fitted script with an error, so few scripts have one.
REFUSED_HABITS = [
    "h = h + paddle.einsum('bi,bj->bij', h, a.tanh()).mean(2)",
    "t = h.sin(); u = h * 1; v = u * 2; paddle.assign(outside.expand_as(h) * 1, u); h = t + u + v",
    "h.detach().scale_(0.5)",
    "h.reshape([-1])[:3] = 0.0",
    "self.shift.set_value(self.shift * 2)",
    "with paddle.no_grad(): self.down.bias.add_(paddle.full([WIDTH], 0.01))",
    "with paddle.no_grad(): self.down.bias[:2] = 0.5",
    "with paddle.no_grad(): self.down.weight.clip_(-0.1, 0.1)",
    "with paddle.no_grad(): paddle.assign(self.down.bias * 0.5, self.down.bias)",
    "with paddle.no_grad(): h.scale_(0.5)",
    "h.register_hook(lambda g: 2 * g) if not h.stop_gradient else None",
]

OPTIMIZERS = [
    "paddle.optimizer.SGD(0.01, model.parameters())",
    "paddle.optimizer.Momentum(0.01, parameters=model.parameters(), weight_decay=0.1)",
    "paddle.optimizer.AdamW(0.01, epsilon=0.01, parameters=model.parameters())",
    "paddle.optimizer.SGD(0.01, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))",
]

# Before a step.
CHANGES = [
    "SCALE *= 1.5",
    "config.weight += 0.25",
    "table['scale'] = 0.5",
    "outside = outside * 1.5",
    "outside.scale_(0.5)",
    "outside = outside.detach(); outside.stop_gradient = False",
    "bank.set_value(np.full(4 * WIDTH, 0.3, 'float32'))",
    "model.depth = 2",
    "model.depth = None",
    "model.eval()",
    "model.train()",
    "<m>.eval()",
    "<p>.stop_gradient = True",
    "<p>.set_value(<p>.numpy() * 0.5)",
    "<p>.register_hook(lambda g: g * 0.5)",
    "model.blocks.append(Residual())",
    "model.set_state_dict({k: v * 0.9 for k, v in model.state_dict().items()})",
    "<m>.register_forward_post_hook(lambda _, i, o: kept.append(o.mean(0)))",
    "<m>.register_forward_post_hook(lambda _, i, o: table.update(feature=o))",
    "<m>.register_forward_post_hook(lambda _, i, o: o * SCALE + 0.5)",
    "<m>.register_forward_pre_hook(lambda _, i: see('an input', i[0].mean().item()))",
    "model.register_forward_post_hook(lambda *_: kept.append(len(kept)))",
    "with paddle.no_grad(): see('a prediction', model(batch(32, 9)))",
    "see('an abandoned call', model(batch(<rows>, 8)))",
    "abandoned = model(batch(<rows>, 8))",
    "model(batch(<rows>, 7), after=fail)",
    "see('a copy', copy.deepcopy(model.head)(batch(2, 0)))",
]

BATCHES = [
    "x = batch(<rows>, <seed>); x.stop_gradient = False",
    "x = batch(2 * <rows>, <seed>)[::2]",
    "x = batch(<rows>, <seed>).T.contiguous().T",
    "x = encoder(batch(<rows>, <seed>))",
]

CALLS = [
    "y = model(x) + model(-x)",
    "y = model(x) * model(x * 0.5).tanh() + model(x + 1)",
    "y = model(x) + model(x[:64]).mean(0)",
    "y = model(x + model(x).mean())",
    "y = model(x=x)",
    "y = model(x, after=lambda y, h: {'y': y, 'h': h})['y']",
    "y, h = model(x, after=lambda y, h: (y, h)); y = y + h[:, :4]",
    "y = model(x, after=lambda y, h: Record(y)).value",
    "y = model(x, after=lambda y, h: Slotted([y, h.argmax(1)])).value[0]",
    "y = model(x, after=lambda y, h: lambda: y)()",
    "y = model(x, after=lambda y, h: y.square().mean())",
    "y = model(x, after=lambda y, h: F.cross_entropy(y, (x[:, 0] > 0).astype('int64')))",
    "x = x * 1; y = model(x, before=lambda x: x.scale_(0.5))",
    "x = x * 1; y = model(x, before=lambda x: x.add_(outside[:WIDTH]) * 1)",
    "x = x * 1; y = model(x, before=lambda x: (x.__setitem__(0, model.head.weight[:, 0]), x * 1)[1])",
    "y = model(x, before=lambda _: x.tanh())",
]

LOSSES = [
    "loss = y.abs().mean()",
    "loss = y.square().mean() + table.pop('aux', 0)",
    "loss = y.square().mean() + table.pop('feature', y).tanh().mean()",
    "loss = y.square().mean() + trained(model)[0].square().mean()",
    "y.scale_(0.5); loss = y.square().mean()",
]

BETWEEN_THE_PASSES = [
    "see('y', y)",
    "see('the loss', loss.item())",
    "y.register_hook(lambda g: g * 2)",
    "SCALE *= 2; config.weight -= 1",
    "paddle.rand([3])",
    "model.eval()",
    "with paddle.no_grad(): see('a teacher', model(batch(32, 9)))",
    "model.head.bias.set_value(model.head.bias.numpy() + 1)",
    "<p>.set_value(<p>.numpy() + 0.1)",
    "<p>.data = <p>.detach() * 0.5",
    "optimizer.step()",
]

BACKWARDS = [
    "(2 * loss).backward()",
    "loss.backward(paddle.full([], 0.5))",
    "paddle.autograd.backward([loss])",
    "loss.backward(retain_graph=True)",
    "see('gradients', paddle.grad(loss, trained(model), allow_unused=True))",
]
