"""Training loops that leave everything a step produces, for comparison with PyTorch's own."""

import copy

import torch


def batches_of(make, count=5):
    torch.manual_seed(1)
    return [make() for _ in range(count)]


def call(function, batch):
    return function(**batch) if isinstance(batch, dict) else function(*batch)


def compiled(backend, **settings):
    """Makes a step of forward and backward pass for `train`."""

    def make(model, _optimizer):
        torch.compiler.reset()
        forward = torch.compile(model, backend=backend, **settings) if backend else model

        def step(*args, **kwargs):
            loss = forward(*args, **kwargs)
            loss.backward()
            return loss.detach()

        return step

    return make


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train(model, batches, make_step, make_optimizer=momentum):
    """Trains a copy, and returns every step's loss, gradients, parameters, buffers and generator state."""
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model)
    step = make_step(model, optimizer)
    torch.manual_seed(2)
    history = {}
    for number, batch in enumerate(batches):
        found = {"loss": call(step, batch), "generator": torch.get_rng_state()}
        found |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
        optimizer.step()
        found |= model.state_dict()
        history |= {(number, name): tensor.clone() for name, tensor in found.items()}
        optimizer.zero_grad()
        assert found["loss"].isfinite()
    return history


def assert_same_bits(got, want):
    assert want
    assert got.keys() == want.keys()
    assert [key for key in want if not torch.equal(got[key], want[key])] == []


def without_gradients(history):
    return {key: tensor for key, tensor in history.items() if not key[1].endswith(".grad")}
