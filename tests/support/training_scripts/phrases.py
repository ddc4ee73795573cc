"""The lines that scripts are made of. The generator fills in what is in angle brackets.

A phrase that starts with `~` is for exact scripts only: it would turn a difference in rounding into a large
one, as a threshold, an argmax or bfloat16 does.

`x` is the batch, `y` the model's result, and `loss` what the backward pass starts from.
"""

from training_scripts.toolkit import IS_ORDINARY, UNLESS_WARNED

LAYERS = [
    "mlp(nn.GELU(), nn.Dropout(0.2))",
    "~mlp(nn.RReLU())",
    "mlp(nn.BatchNorm1d(INNER), nn.SiLU())",
    "recurrent(nn.LSTM)",
    "mlp(Apply(lambda h: ByAddress.apply(h.float().contiguous())))",
    "checkpointed(reentrant=False)",
    "attention(dropout=0.1)",
    "mlp(Apply(in_double), nn.GELU())",
    "convolution()",
    "mlp(nn.Tanh(), Apply(neighbours))",
    "nn.Sequential(mlp(), nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))",
    "mlp(Apply(partly_noisy), nn.Tanh())",
    "~Apply(experts, mlp(), mlp())",
    "mlp(Apply(ByTransform.apply))",
    "checkpointed(reentrant=True)",
    "mlp(Noted(), nn.GELU())",
    "convolution(mkldnn=False)",
    "~mlp(nn.ReLU(inplace=True), nn.Dropout(0.1))",
    "nn.Sequential(mlp(), torch.jit.trace(nn.Linear(WIDTH, WIDTH), torch.ones(1, WIDTH), check_trace=False))",
    "mlp(Apply(InPlace.apply))",
    "attention(dropout=0.0)",
    "~nn.Sequential(mlp(), Apply(lambda h, q: q(h.float().T).T, fake_quantizer()))",
    "Apply(lambda h, f: f(f(h)), mlp())",
    "mlp(nn.LayerNorm(INNER), own_generator())",
    "Apply(lambda h, f: f(h) if torch.rand(()) < 0.7 else 0 * h, mlp())",
    "mlp(Apply(torch.func.vmap(lambda row: row.sin() * row.mean())))",
    "recurrent(nn.GRU)",
    "~Apply(lambda h, f, g: f(h) if h.mean() > 0 else g(h), mlp(), mlp(nn.Tanh()))",
    "nn.Sequential(mlp(), nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)))",
    "~Apply(lambda h, f: torch.autocast('cpu')(f)(h).float(), mlp())",
    "nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH, momentum=None))",
]

OPTIMIZERS = [
    "torch.optim.SGD(model.parameters(), 0.02)",
    "torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, foreach=True)",
    "torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=True)",
    # A small `eps` would blow up gradients that are nothing but rounding.
    "torch.optim.Adam(model.parameters(), 0.005, eps=1e-2)",
    "torch.optim.AdamW(model.parameters(), 0.005, eps=1e-2, foreach=True)",
    "torch.optim.AdamW(model.parameters(), 0.005, eps=1e-2, fused=True)",
]

# Expressions that read the tensor <t>.
READS = [
    "<t>",
    "<t>.square().mean().item()",
    "float(<t>.detach().norm())",
    "<t>.flatten()[:8].tolist()",
    "<t>.detach().float().numpy()",
    "np.array(<t>.detach().float())",
    "np.from_dlpack(<t>.detach().float())",
    "~repr(<t>.detach())",
    "~f'{<t>.mean():.6f} {<t>.detach()}'",
    "saved_and_loaded(<t>.detach())",
    "pickle.loads(pickle.dumps(<t>.detach()))",
    "copy.deepcopy(<t>.detach())",
    "~'up' if <t>.sum() > 0 else 'down'",
    "~(<t> > 0.5).nonzero()",
    "bool(<t>.isfinite().all())",
    "(<t>.shape, <t>.stride(), <t>.dtype, <t>.requires_grad, <t>.is_leaf)",
    "torch.inference_mode()(lambda: <t>[..., None].abs().mean().item())()",
    "in_thread(lambda: <t>.detach().abs().sum().item())",
]
# These take the tensor itself, so that no op comes between a write and the read. <t> is a float32 leaf that
# needs no gradient.
DIRECT_READS = [
    "<t>.numpy()",
    "np.array(<t>)",
    "<t>.tolist()",
    "saved_and_loaded(<t>)",
    "pickle.loads(pickle.dumps(<t>))",
    "copy.deepcopy(<t>)",
    "~f'{<t>}'",
]

# Writes to <t>, which may use the number <v>. Autograd counts these, and refuses a saved tensor after one.
COUNTED_WRITES = [
    "<t>.detach().mul_(0.5).add_(<v>)",
    "with torch.no_grad(): <t>[..., ::2] += <v>",
    "torch.add(0.5 * <t>.detach(), <v>, out=<t>.detach())",
    "with torch.no_grad(): torch._foreach_mul_([<t>], -0.5)",
    "with torch.no_grad(): <t>.copy_(<t>.flip(-1))",
]
# It does not count these, so the backward pass sees what they leave in a saved tensor.
UNCOUNTED_WRITES = [
    "<t>.data.mul_(0.5)",
    "<t>.data.neg_().add_(<v>)",
    "<t>.data.clamp_(-0.1, 0.1)",
    "<t>.data[..., :4].normal_(0, 0.1)",
    "<t>.data = 0.9 * <t>.data + <v>",
    "torch._foreach_add_([<t>.data], 0.05)",
    "if <t>.dtype == torch.float32: <t>.detach().numpy()[..., 1::2] *= -0.5",
]

SAVED = ["model.scale", "model.frozen.weight", "model.head.weight", "next(model.blocks.parameters())"]
UNSAVED = ["model.shift", "model.frozen.bias", "model.head.bias"]

# What else a `Habit` does.
HABITS = [
    "self.array *= -0.5",
    "self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)",
    "self.shift = 0.9 * self.shift + 0.1 * h.detach().mean(0)",
    "kept.append(a.detach().mean(0))",
    "self.last = h.detach()",
    "if a.requires_grad: a.register_hook(lambda g: 0.5 * g)",
    "if h.requires_grad: h.register_hook(own(lambda g: see('an inner gradient', g.norm().item())))",
    "see('a draw', torch.rand(2).tolist())",
    "with torch.random.fork_rng(devices=[]): torch.manual_seed(3); h.add_(torch.rand(WIDTH))",
]

# <p> is a parameter that is trained, <w> a linear layer's weight, and <m> a block. `handles` takes what can
# be removed later.
HOOKS = [
    "handles.append(<p>.register_hook(own(lambda g: see_gradient('a gradient in its hook', g))))",
    "handles.append(<p>.register_hook(own(lambda g: g / (1 + g.norm().item()))))",
    "once(<p>.register_hook, own(lambda g: 2 * g))",
    "handles.append(<p>.register_post_accumulate_grad_hook(own(lambda p: see_gradient('p.grad', p.grad))))",
    "handles.append(<p>.register_post_accumulate_grad_hook(lambda p: see('p.grad', p.grad.data.numpy())))",
    "handles.append(<w>.register_post_accumulate_grad_hook(lambda p: see('all so far', gradients(model))))",
    """\
def to_bucket(p):
    buckets.append(torch.empty(p.shape, dtype=p.dtype).copy_(p.grad.detach()))
    p.grad.data = buckets[-1].data
handles += [p.register_post_accumulate_grad_hook(own(to_bucket)) for p in trained(model)[::2]]""",
    """\
def update(p):
    torch.optim.SGD([p], 0.02).step()
    p.grad = None
handles += [p.register_post_accumulate_grad_hook(own(update)) for p in trained(model)]""",
    """\
def reduce(*_, p=<p>):
    see_gradient("the gradient after its node", p.grad)
    if p.grad is not None: p.grad.data.div_(2)
node = torch.autograd.graph.get_gradient_edge(<p>).node
handles.append(node.register_hook(own(reduce)))""",
    """\
def queue(_):
    torch.autograd.Variable._execution_engine.queue_callback(lambda: see("at the end", gradients(model)))
handles.append(<p>.register_hook(queue))""",
    "handles.append(<m>.register_forward_hook(own(lambda m, i, o: see('an output', o.norm().item()))))",
    "handles.append(<m>.register_forward_hook(own(lambda m, i, o: kept.append(o.detach()[0].clone()))))",
    "handles.append(<m>.register_forward_hook(lambda m, i, o: 0.5 * o))",
    "once(<m>.register_forward_pre_hook, lambda m, i: i[0].tanh())",
    "handles.append(model.head.register_full_backward_hook(own(lambda m, i, o: see('o', o[0].norm()))))",
    "handles.append(model.head.register_full_backward_pre_hook(lambda m, o: (0.5 * o[0],)))",
    "once(<w>.register_hook, fail)",
    "once(<w>.register_post_accumulate_grad_hook, fail)",
    "once(<m>.register_forward_hook, fail)",
]

CHANGES = [
    "model.eval()",
    "model.train()",
    "<m>.train(not <m>.training)",
    "<m>.requires_grad_(False)",
    "model.requires_grad_(True)",
    "model.depth = 2",
    "model.depth = len(model.blocks)",
    "while handles: handles.pop().remove()",
    "torch.manual_seed(5)",
    "model.load_state_dict(first_state)",
    "arrays.append(<state>.detach().numpy())",
]

BATCHES = [
    "x = batch(<rows>, <seed>).requires_grad_()",
    "x = batch(<rows>, <seed>).T.contiguous().T",
    "arrays.append(batch(<rows>, <seed>).numpy()); x = torch.from_numpy(arrays[-1])",
    "x = batch(<rows> + 64, <seed>)[64:]",
]

CALLS = [
    "allow(x.nbytes); y = model(x) * model(x.flip(0)).sigmoid()",
    "y = model(model(x))",
    "model(x); y = model(x)",
    "allow(2 * x.nbytes)\nwith torch.no_grad(): target = model(x)\ny = model(x) - 0.5 * target",
    "with torch.inference_mode(): see('a score', model(x).square().mean().item())\ny = model(x)",
    "~with torch.autocast('cpu'): y = model(x).float()",
    "y = model(x, tokens=torch.arange(len(x)) % 8)",
    "y = model(x, repeats=2)",
    "allow(4 * x.nbytes); y = model.forward(x)",
    "y = x\nfor block in model.blocks: y = y + block(y)",
    "y = model(x) + model.blocks[0](x)",
    "allow(4 * x.nbytes); y = model(encoder(x).tanh())",
    "y = other(model(x))",
    "y = model(x) + other(x)",
    "allow(x.nbytes)\nwith torch.no_grad(): target = other(x)\ny = model(x) - target",
    "y = torch.func.functional_call(model, {'head.bias': 2 * model.head.bias}, (x,))",
    "y = checkpoint(model, x, use_reentrant=False)",
    "y = sum(torch.func.jvp(model, (x,), (torch.ones_like(x),)))",
    # Eager mode cannot differentiate a softmax's tangent, which it computes in place.
    """\
with forward_ad.dual_level():
    y, slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
    y, slope = y + slope.detach(), None""",
    f"""\
packed = []
with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t.detach(), lambda t: t):
    y = model(x)
see("tensors are packed, {UNLESS_WARNED}", bool(packed))""",
]

LOSSES = [
    "loss = F.cross_entropy(y, torch.arange(len(y)) % WIDTH)",
    "~with torch.autocast('cpu'): loss = F.cross_entropy(y.bfloat16(), torch.arange(len(y)) % WIDTH)",
    "loss = F.mse_loss(y, x.detach())",
    "loss = (y * torch.randn_like(y)).mean() + 0.01 * model.head.weight.square().sum()",
    "loss = y.repeat(1, 4).sin().square().mean()",
    "~loss = y[y > 0].sum() / len(y)",
]

# With `y` and `loss` at hand, before the backward pass or after it.
USES = [
    "~kept.append(y.argmax(-1))",
    "kept.append(y.detach().mean(0))",
    "kept.append(y.detach())",
    "kept.append(loss)",
    "kept.append(loss.detach())",
    "total = y.detach()[:64].clone() if total is None else total.add_(y.detach()[:64])",
    "total = loss.detach() + (torch.zeros(64, WIDTH) if total is None else total)",
    "see('a draw', torch.rand(2))",
    "see('the generator', torch.get_rng_state())",
    "for array in arrays: array *= 0.5",
    "see('the buffers', list(model.buffers()))",
    "see('the saved model', list(saved_and_loaded(model.state_dict()).values()))",
    "torch._foreach_lerp_([other.head.weight.data], [model.head.weight.data], 0.5)",
]

BETWEEN_THE_PASSES = [
    "y.register_hook(own(lambda g: see('the gradient of y', g)))",
    "y.register_hook(lambda g: g.flip(0))",
    "y.register_hook(fail)",
    "y.retain_grad()",
    "loss.grad_fn.register_prehook(lambda g: (2 * g[0],))",
    "loss /= 2",
    "model.zero_grad()",
    "optimizer.step()",
    "model.load_state_dict(first_state)",
    "model.frozen.load_state_dict(model.head.state_dict())",
    "model.train(not model.training)",
    "torch.manual_seed(7)",
    "torch.set_default_dtype(torch.float64)",
    "torch.backends.mkldnn.enabled = False",
    "x = None",
    "with torch.no_grad(): see('another batch', model(batch(64, 9)))",
]

BACKWARDS = [
    "y.backward(torch.full_like(y, 1e-3))",
    "torch.autograd.backward([loss, y.mean()])",
    "see('gradients', torch.autograd.grad(loss, trained(model), allow_unused=True))",
    "loss.backward(inputs=trained(model)[::3])",
    "loss.backward(retain_graph=True)",
    "loss.backward(create_graph=True)",
    "loss.backward(retain_graph=True); y.mean().backward()",
    "loss.backward(); loss.backward()",
    """\
slopes = torch.autograd.grad(loss, trained(model)[:2], create_graph=True, materialize_grads=True)
(loss + sum(slope.square().sum() for slope in slopes)).backward()
del slopes""",
    """\
cut = y.detach().requires_grad_()
cut.square().mean().backward()
y.backward(cut.grad)""",
    """\
start = loss.detach().requires_grad_()
start.register_hook(lambda g: loss.backward(g))
start.backward()""",
    """\
def again(g):
    with torch.enable_grad(): (g * model(batch(128, 3)).square().mean()).backward()
start = loss.detach().requires_grad_()
start.register_hook(again)
loss.backward()
<next step>
start.backward()""",
    "in_thread(loss.backward)",
    """\
with threads() as pool:
    logged = pool.submit(lambda: y.detach().square().mean().item())
    loss.backward()
see("what a thread logged", logged.result())""",
    f"loss.backward(); see('the loss {IS_ORDINARY}', type(loss) is torch.Tensor)",
    "pass  # the step is abandoned",
]

AFTER_BACKWARD = [
    "see('the norm', nn.utils.clip_grad_norm_(model.parameters(), 0.5))",
    "nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=False) if gradients(model) else None",
    "see('the gradients of x and y', [None if x is None else x.grad, y.grad])",
    "kept.extend(gradients(model)[:2])",
]

# Steps of their own.
INTERLUDES = [
    "with torch.no_grad(): see('an evaluation', model(batch(<rows>, 8)))",
    "with torch.inference_mode(): see('an evaluation', model(batch(<rows>, 8)).square().mean().item())",
    "with torch.no_grad(): kept.append(model(batch(<rows>, 8)).mean(0))",
    "see('a score', model(batch(<rows>, 8)).square().mean().item())",
    "model.fails_after = <block>; model(batch(<rows>, 8))",
    "model(batch(<rows>, 8)[:, 1:])",
    # A kernel's error may come as late as the backward pass, so what lies between is put back.
    """\
try:
    model(batch(<rows>, 8), tokens=torch.full((<rows>,), 8)).square().mean().backward()
finally:
    model.load_state_dict(first_state); model.zero_grad(); torch.manual_seed(2)""",
]
