"""Whole steps from files: optimizers, DGC, fake tensors, and what is refused."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import graphopt
import graphopt.torch
from graphopt import GraphoptError
from stock_torch import assert_same_bits, batches_of, compiled, momentum, train, without_gradients
from torch_models import gpt2, llama


class Mlp(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(3)))

    def forward(self, x, power=2):
        return super().forward(x).pow(power).mean()


@pytest.fixture
def batches():
    return batches_of(lambda: (torch.randn(64, 32),))


def whole_step(folder, passes, example):
    def make(model, optimizer):
        graphopt.torch.export(folder / "in.json", model, example, optimizer=optimizer)
        report = graphopt.rewrite(folder / "in.json", folder / "out.json", passes)
        assert all(entry["changed"] for entry in report["passes"])
        return graphopt.torch.load(folder / "out.json", model, optimizer)

    return make


def two_groups(model):
    biases, weights = ([p for p in model.parameters() if p.dim() == rank] for rank in (1, 2))
    return torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 0.1}], lr=0.01)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1),
        lambda model: torch.optim.SGD(
            model.parameters(), 0.1, momentum=0.8, nesterov=True, weight_decay=0.01
        ),
        lambda model: torch.optim.Adam(model.parameters(), 0.01, betas=(0.8, 0.9), weight_decay=0.1),
        two_groups,
    ],
)
def test_updates_are_the_optimizers_own(make_optimizer, batches, tmp_path):
    got = train(Mlp(), batches, whole_step(tmp_path, "recompute", batches[0]), make_optimizer)
    assert_same_bits(got, without_gradients(train(Mlp(), batches, compiled(None), make_optimizer)))


def test_a_scheduler_and_eager_steps_share_the_optimizer(batches, tmp_path):
    def run(uses_file):
        model = Mlp()
        optimizer = two_groups(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = whole_step(tmp_path, "", batches[0])(model, optimizer) if uses_file else None
        for number, batch in enumerate(batches):
            if step and number % 2 == 0:
                step(*batch)
            else:
                model(*batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            scheduler.step()
        return model.state_dict()

    assert_same_bits(run(True), run(False))


def test_gradients_accumulate_without_an_optimizer(batches, tmp_path):
    ours, theirs = Mlp(), Mlp()
    graphopt.torch.export(tmp_path / "step.json", ours, batches[0])
    step = graphopt.torch.load(tmp_path / "step.json", ours)
    for (x,) in batches:
        step(x.T.contiguous().T)
        theirs(x).backward()
    assert_same_bits(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)))


def test_dgc_follows_the_papers_recurrence(batches, tmp_path):
    passes = "recompute,dgc{sparsity=0.5,0.75 rampup_begin_step=1 rampup_step=2 min_elements=100}"
    got = train(Mlp(), batches, whole_step(tmp_path, passes, batches[0]))

    model = Mlp()
    velocity = {p: torch.zeros_like(p) for p in model.parameters()}
    residual = {p: torch.zeros_like(p) for p in model.parameters()}
    for number, (batch, density) in enumerate(zip(batches, [1, 0.5, 0.25, 0.25, 0.25], strict=True)):
        gradients = torch.autograd.grad(model(*batch), list(model.parameters()))
        for (name, p), gradient in zip(model.named_parameters(), gradients, strict=True):
            residual[p] += velocity[p].mul_(0.9).add_(gradient)
            sent = torch.ones_like(p, dtype=torch.bool)
            if p.dim() == 2 and density < 1:
                sent = (
                    residual[p].abs() >= residual[p].abs().flatten().topk(int(density * p.numel())).values[-1]
                )
                velocity[p][sent] = 0
            p.data -= 0.01 * residual[p] * sent
            residual[p][sent] = 0
            torch.testing.assert_close(got[number, name], p.data, rtol=1e-6, atol=1e-8)


def test_dgc_resumes_from_saved_state(batches, tmp_path):
    def run(restart_at):
        model = Mlp()
        optimizer = momentum(model)
        step = whole_step(tmp_path, "dgc{sparsity=0.5,0.9 rampup_step=6 min_elements=1}", batches[0])(
            model, optimizer
        )
        for number, batch in enumerate(batches):
            if number == restart_at:
                saved = step.state_dict()
                step = graphopt.torch.load(tmp_path / "out.json", model, optimizer)
                step.load_state_dict(saved)
            step(*batch)
        return model.state_dict()

    assert_same_bits(run(2), run(None))


@pytest.mark.parametrize("make_optimizer", [momentum, lambda model: torch.optim.AdamW(model.parameters())])
def test_the_main_job_trains_gpt2(make_optimizer, tool):
    torch.manual_seed(0)
    model, make_batch = gpt2()
    batch, optimizer = make_batch(), make_optimizer(model)
    graphopt.torch.export(tool.folder / "in.json", model, kwargs=batch, optimizer=optimizer)
    assert (
        tool.rewrite("recompute,dgc{min_elements=1024 sparsity=0.99}", "in.json")["counts"][
            "compressed_parameters"
        ]
        > 10
    )
    step = graphopt.torch.load(tool.folder / "out.json", model, optimizer)
    losses = [step(**batch) for _ in range(20)]
    assert losses[-1] < losses[0] - 0.05


def test_a_model_too_big_for_the_machine_is_planned_on_fake_tensors(tool):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, make_batch = llama(2, 65536, 262144, 512, 32000, 8, 4096, 0.0)
        graphopt.torch.export(
            tool.folder / "in.json",
            model,
            kwargs=make_batch(),
            optimizer=torch.optim.AdamW(model.parameters()),
        )
    resident = tool.json("stats", "in.json")["resident_bytes"]
    assert resident["parameters"] == 4 * sum(p.numel() for p in model.parameters()) > 500e9
    assert resident["state"] >= 2 * resident["parameters"]


def test_a_file_from_fake_tensors_trains_the_real_model(batches, tmp_path):
    with FakeTensorMode(allow_non_fake_inputs=True):
        graphopt.torch.export(tmp_path / "step.json", Mlp(), (torch.empty(64, 32),))
    got = train(Mlp(), batches, lambda model, _: graphopt.torch.load(tmp_path / "step.json", model))
    assert_same_bits(got, train(Mlp(), batches, compiled(None)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("exported") / "step.json", Mlp()
    graphopt.torch.export(path, model, (torch.randn(64, 32),), {"power": 2}, optimizer=momentum(model))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "os.system"}, "no such operator"),
        ({"op": "load_library.__call__"}, "no such operator"),
        ({"op": "aten.gelu.__class__"}, "no such operator"),
        ({"op": "python.print"}, "no such operator"),
        ({"op": "aten.gelu.default(open('ran', 'w'))"}, "no such operator"),
        ({"attrs": {"x=open('ran', 'w'), y": 1}}, "takes no argument"),
        ({"attrs": {"approximate": {"dtype": "load"}}}, "malformed"),
        ({"attrs": {"approximate": {"object": 0}}}, "malformed"),
    ],
)
def test_a_file_is_never_evaluated(change, message, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, model = json.loads(exported.read_text()), Mlp()
    next(op for op in program["ops"] if op["op"] == "aten.gelu.default").update(change)
    (tmp_path / "bad.json").write_text(json.dumps(program))
    with pytest.raises(GraphoptError, match=rf"bad.json: op \d+ .*{message}"):
        graphopt.torch.load("bad.json", model, momentum(model))
    assert not (tmp_path / "ran").exists()


def test_names_in_a_file_stay_text(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        exported.read_text()
        .replace('"gelu"', json.dumps("x = open('ran', 'w'); y"))
        .replace('"rate0"', '"exit()"')
    )
    (tmp_path / "odd.json").write_text(text)
    model, x = Mlp(), torch.randn(64, 32)
    assert graphopt.torch.load("odd.json", model, momentum(model))(x, power=2) == Mlp()(x)
    assert not (tmp_path / "ran").exists()


def test_a_step_refuses_what_it_was_not_exported_for(exported):
    model, x = Mlp(), torch.randn(64, 32)
    optimizer = momentum(model)
    step = graphopt.torch.load(exported, model, optimizer)
    for work, message in [
        (
            lambda: step(x[:3], power=2),
            r"'arg0' was exported as f32\[64,32\], but is torch.float32 of shape \[3, 32\]",
        ),
        (lambda: step(x, power=4), "exported for the arguments {'power': 2}"),
        (lambda: step(power=2), "the argument 'arg0' is missing"),
        (lambda: graphopt.torch.load(exported, model), "needs the optimizer"),
        (
            lambda: graphopt.torch.load(exported, nn.Linear(2, 2), optimizer),
            "the parameter '0.0.weight' is missing",
        ),
        (
            lambda: graphopt.torch.load(exported, model, torch.optim.SGD(model.parameters())),
            "group 0 was exported with .* which needs other state",
        ),
        (lambda: graphopt.torch.load(exported.with_name("none.json"), model), "none.json"),
    ]:
        with pytest.raises(GraphoptError, match=message):
            work()
    assert_same_bits(model.state_dict(), Mlp().state_dict())


def test_export_says_what_it_cannot_do(tmp_path):
    model, x = Mlp(), torch.randn(64, 32)
    for settings, message in [
        ({"loss": lambda model, x: model[0](x)}, "must be a scalar"),
        ({"loss": lambda model, x: x.sum()}, "depends on no parameter"),
        ({"loss": lambda model, x: model(x) if x.sum() > 0 else -model(x)}, "cannot be traced as one graph"),
        ({"optimizer": torch.optim.RMSprop(model.parameters())}, "RMSprop is not SGD, Adam or AdamW"),
        ({"optimizer": torch.optim.Adam(model.parameters(), amsgrad=True)}, "amsgrad"),
        ({"dynamic": {"x": {0: "rows"}}}, "no tensor argument 'x'; there are arg0"),
    ]:
        with pytest.raises(GraphoptError, match=message):
            graphopt.torch.export(tmp_path / "step.json", model, (x,), **settings)
    assert list(tmp_path.iterdir()) == []


def test_many_exports_in_one_process(tmp_path):
    for rows in range(2, 14):
        graphopt.torch.export(
            tmp_path / "step.json",
            nn.Linear(4, 4),
            (torch.randn(rows, 4),),
            loss=lambda model, x: model(x).sum(),
        )
        assert f"f32[{rows},4]" in (tmp_path / "step.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": "recompute{segments=Nothing}"}, "'Nothing' matches the scope of no forward op"),
        ({"pases": ""}, "no option 'pases'"),
    ],
)
def test_a_failure_in_the_backend_is_an_exception(options, message, batches):
    with pytest.raises(Exception, match=f"GraphoptError: .*{message}"):
        train(Mlp(), batches, compiled("graphopt", options=options))


def test_the_backend_needs_no_import():
    code = "import sys, torch; f = torch.compile(torch.nn.Linear(4, 4), backend='graphopt')"
    code += "; f(torch.ones(4)).sum().backward(); assert 'graphopt.torch' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stored_step_of_version_1_still_trains(testdata):
    class Normed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    model = Normed(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8))
    batches = batches_of(lambda: (torch.randn(20, 8),), 2)
    path = testdata / "graphopt" / "v1-torch.json"
    got = train(model, batches, lambda model, optimizer: graphopt.torch.load(path, model, optimizer))
    assert_same_bits(got, without_gradients(train(model, batches, compiled("aot_eager"))))
