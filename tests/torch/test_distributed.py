"""Two ranks over gloo, on loopback."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives

from gloo_ranks import process_group, run_two_ranks


class Wide(nn.Sequential):
    def __init__(self, sums=False):
        torch.manual_seed(0)
        super().__init__(
            *(
                nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.Dropout(0.1))
                for _ in range(6)
            )
        )
        self.sums = sums

    def forward(self, x):
        for block in self:
            x = block(x)
            x = (
                x + collectives.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD).sin() * x
                if self.sums
                else x
            )
        return x.square().mean()


def gradients(model, backend, **settings):
    torch.compiler.reset()
    torch.manual_seed(dist.get_rank())
    torch.compile(model, backend=backend, **settings)(torch.randn(512 + 64 * dist.get_rank(), 256)).backward()
    return [p.grad for p in model.parameters()]


@process_group()
def run_rank():
    reports = []
    options = {"passes": "recompute", "report": reports.append}

    def ddp():
        return nn.parallel.DistributedDataParallel(Wide(), bucket_cap_mb=1)

    got = gradients(ddp(), "graphopt", options=options)
    assert all(map(torch.equal, got, gradients(ddp(), "aot_eager")))
    assert len(reports) > 1 and any(report["passes"][-1]["changed"] for report in reports)

    got = gradients(ddp(), "graphopt", options={"passes": "fit{budget=80%}"})
    assert all(map(torch.equal, got, gradients(ddp(), "eager")))

    got = gradients(Wide(sums=True), "graphopt", options=options, fullgraph=True)
    assert all(map(torch.equal, got, gradients(Wide(sums=True), "aot_eager", fullgraph=True)))
    assert reports[-1]["passes"][-1]["changed"]


def test_split_graphs_and_collectives(tmp_path):
    run_two_ranks(tmp_path, __file__)


if __name__ == "__main__":
    run_rank()
