"""The scratch that the fact `kernel` stands for bounds what PyTorch's CPU allocator hands out."""

import json
import math
from dataclasses import dataclass

import pytest
import torch

from graphs import Graph
from torch_memory import measured_peak

aten = torch.ops.aten
ELEMENTS = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16"}


@dataclass
class Layer:
    input: tuple[int, ...]
    channels: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False

    def attributes(self):
        axes = len(self.input) - 2
        return {
            "stride": [self.stride] * axes,
            "padding": [(self.window - 1) // 2] * axes,
            "dilation": [self.dilation] * axes,
            "transposed": self.transposed,
            "output_padding": [0] * axes,
            "groups": self.groups,
        }

    def weight(self):
        first, second = (self.input[1], self.channels)[:: 1 if self.transposed else -1]
        return (first, second // self.groups, *[self.window] * (len(self.input) - 2))


LAYERS = {
    "plain": Layer((8, 16, 48, 48), 16, 5),
    "stem": Layer((8, 3, 96, 96), 40, 7, stride=2),
    "strided": Layer((8, 64, 28, 28), 128, 3, stride=2),
    "pointwise": Layer((8, 40, 28, 28), 72, 1),
    "shortcut": Layer((8, 64, 28, 28), 128, 1, stride=2),
    "grouped": Layer((16, 24, 32, 32), 48, 3, groups=4),
    "depthwise": Layer((8, 40, 28, 28), 40, 3, groups=40),
    "wide depthwise": Layer((8, 32, 56, 56), 32, 7, groups=32),
    "dilated": Layer((32, 16, 32, 32), 16, 3, dilation=2),
    "transposed": Layer((16, 32, 24, 24), 16, 4, stride=2, transposed=True),
    "1d": Layer((8, 24, 2000), 48, 5),
    "3d": Layer((4, 16, 12, 16, 16), 16, 3),
    "grouped 3d": Layer((16, 16, 10, 12, 12), 16, 3, groups=4),
}


@pytest.fixture
def threads(dtype):
    """The most that the rule allows for. Float64 is unfolded, which takes as much with one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if dtype == torch.float64 else 4)
    yield
    torch.set_num_threads(before)


def type_of(tensor):
    return "none" if tensor is None else f"{ELEMENTS[tensor.dtype]}{list(tensor.shape)}"


def order_of(tensor):
    return [] if tensor is None or tensor.is_contiguous() else list(tensor.dim_order())


def counted_scratch(tool, op, operands, attributes, results, kernel):
    graph = Graph()
    names = [graph.input(f"operand{slot}", type_of(each)) for slot, each in enumerate(operands)]
    graph.add(str(op), names, "none", attributes, kernel=kernel, dim_orders=list(map(order_of, results)))
    graph.ops[0]["out"] = [
        {"name": f"result{slot}", "type": type_of(each)} for slot, each in enumerate(results)
    ]
    return tool.json("stats", graph.write(tool.folder / "call.json"))["scratch_bytes"]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", ELEMENTS, ids=ELEMENTS.values())
@pytest.mark.parametrize("name", LAYERS)
def test_the_rule_bounds_the_allocator(tool, threads, name, dtype, layout):
    layer = LAYERS[name]
    x, weight, bias = (
        torch.randn(size, dtype=dtype) for size in (layer.input, layer.weight(), layer.channels)
    )
    if layout == "channels_last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 else x
    attributes = layer.attributes()
    backend = torch._C._select_conv_backend(x, weight, bias, *attributes.values())
    kernel = "unfolds" if backend.name.startswith("Slow") else "reorders"
    y = aten.convolution(x, weight, bias, **attributes)
    calls = [(aten.convolution.default, (x, weight, bias), attributes)] + [
        (
            aten.convolution_backward.default,
            (y, x, weight),
            attributes | {"bias_sizes": [layer.channels], "output_mask": mask},
        )
        for mask in ([True, True, True], [True, False, False], [False, True, True])
    ]
    for op, operands, keys in calls:
        results = op(*operands, **keys) if "output_mask" in keys else [y]
        results = [
            each if wanted else None
            for each, wanted in zip(results, keys.get("output_mask", [True]), strict=True)
        ]
        peak = measured_peak(lambda: op(*operands, **keys))  # noqa: B023
        counted = counted_scratch(tool, op, operands, keys, results, kernel)
        counted += sum(each.nbytes for each in results if each is not None)
        assert peak <= counted <= 2 * peak + 5 * (x.nbytes + y.nbytes), (op, keys)


def test_scratch_follows_tiles_and_dynamic_dimensions(tool):
    graph, layer, images = Graph(n=64), LAYERS["plain"], "f64[n,16,48,48]"
    operands = [graph.input("x", images), graph.input("weight", "f64[16,16,5,5]", "parameter"), None]
    y = graph.add("aten.convolution.default", operands, images, layer.attributes(), kernel="unfolds")
    graph.outputs = [graph.add("aten.sum.default", [y], "f64[]")]
    source = graph.write(tool.folder / "in.json")
    report = tool.json("--passes=fit{budget=30% tile}", "--peak-formulas", source, "out.json")
    assert report["before"]["scratch_bytes"] > 64 * 25 * 8 * 16 * 48 * 48
    assert report["passes"][0]["warnings"] == []
    tiles = [
        op for op in json.loads((tool.folder / "out.json").read_text())["ops"] if "convolution" in op["op"]
    ]
    assert len(tiles) > 1 and {op["facts"]["kernel"] for op in tiles} == {"unfolds"}
    peak = tool.json("stats", "out.json", "--dim=n=1000")["peak_bytes"]
    sums = report["after"]["peak_formulas"]["0"]
    bound = max(sum(factor * math.pow(1000, len(names)) for factor, names in terms) for terms in sums)
    assert peak <= bound <= 1.02 * peak
