"""A fitted model's kernels run later than eager mode's, and must still see what eager mode's would have."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import graphopt.torch
from kernel_calls import watching

address = torch._C._data_address


class Calling(nn.ModuleList):
    def __init__(self, function, *modules):
        super().__init__(modules)
        self.function = function

    def forward(self, *args):
        return self.function(*self, *args)


def fitted(model, budget=None):
    return graphopt.torch.fit(model.cuda(), budget, quiet=True)


def head():
    """Its logits are too large to be computed unasked."""
    return fitted(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4096, bias=False)), "24MiB")


def rows():
    return torch.zeros(512, 64, device="cuda")


def weights_multiplied():
    return watching("mm", lambda _, weight: address(weight))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_logits_read_after_the_update_come_from_the_old_weight(kind, options, has_own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        model = head()
        logits = model(rows())
        logits.square().mean().backward()
        with weights_multiplied() as weights:
            kind(model.parameters(), **options).step()
            logits.argmax(-1)
    assert weights and address(model[2].weight) not in weights


@pytest.mark.parametrize("reach", [lambda weight: weight, lambda weight: weight.data], ids=["itself", "data"])
def test_a_teacher_updated_between_the_passes_gives_its_old_targets(reach):
    student, teacher = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False).requires_grad_(False)
    loss = fitted(Calling(lambda a, b, x: (a(x) - b(x)).square().mean(), student, teacher))(rows())
    with torch.no_grad():
        torch._foreach_lerp_([reach(teacher.weight)], [student.weight], 0.5)
    with weights_multiplied() as weights:
        loss.backward()
    assert weights and address(teacher.weight) not in weights


def test_a_step_on_another_stream_copies_nothing_on_the_default_one(card):
    """A write on the step's stream would not wait for such a copy."""
    copies = card.default_stream_copies
    with torch.cuda.stream(torch.cuda.Stream()):
        model, x = head(), rows()
        logits = model(x)
        x.data.zero_()
        logits.square().mean().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert card.default_stream_copies == copies


def test_a_loaders_stream_does_not_get_back_a_batch_that_kernels_still_read():
    model, loader = head(), torch.cuda.Stream()
    with torch.cuda.stream(loader):
        x = rows()
    torch.cuda.current_stream().wait_stream(loader)
    loss, was_at = model(x).sum(), address(x)
    x.record_stream(torch.cuda.current_stream())
    loss.backward()
    del x, loss
    with torch.cuda.stream(loader):
        assert address(rows()) != was_at


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.zeros(1, 1, pin_memory=True).copy_(x, non_blocking=True),
    ],
    ids=["to", "copy_"],
)
@pytest.mark.parametrize("is_in_the_model", [False, True])
def test_a_non_blocking_copy_has_landed_after_a_synchronization(copy, is_in_the_model):
    def read(result):
        on_host = copy(result.detach())
        torch.cuda.synchronize()
        return on_host.item()

    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data = torch.tensor([[7.0]])
    inside, outside = (read, float) if is_in_the_model else (torch.clone, read)
    assert outside(fitted(Calling(lambda layer: inside(layer.weight.clone()), layer))()) == 7


def test_foreach_ops_still_take_sparse_tensors_and_tracers():
    head()(rows()).sum().backward()
    sparse = torch.empty(4, 4, layout=torch.sparse_coo, device="cuda")
    torch._foreach_zero_([sparse])
    assert sparse.is_sparse
    traced = make_fx(lambda x: torch._foreach_add_([x], 1), tracing_mode="fake")(rows())
    assert "_foreach_add_" in traced.code
