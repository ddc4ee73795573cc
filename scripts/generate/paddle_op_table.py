"""Write op_table.inc from the op definitions in the installed Paddle.

    .venv/bin/python scripts/generate/paddle_op_table.py lib/frameworks/paddle

generated_ops.cpp beside it explains the notation.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import paddle
from paddle.decomposition import recompute

DIALECT = "pd_op."

# Paddle's definitions have no mark for randomness. Most random ops have a seed among their arguments;
# the kernels of these draw from the generator without one.
DRAWS_WITHOUT_SEED = re.compile(
    r"bernoulli|binomial|dirichlet|exponential|gumbel_softmax|multinomial|poisson|rand(int|om|perm)?"
    r"|random_routing|rrelu|standard_gamma|graph_khop_sampler|(graph|weighted)_sample_neighbors"
)
SEED_ARGUMENT = re.compile(r"seed|random|rng|dropout")
# Side effects that the definitions leave out. An `empty` tensor has no repeatable contents.
ORDERED = re.compile(
    r"empty(_like)?|check_numerics|accuracy_check|(en|dis)able_check_model_nan_inf|sync_calc_stream"
    r"|(load|save)_combine|read_file"
)
# These kernels change or alias their operands in ways that the definitions do not show.
UNDESCRIBED = re.compile(
    r"auc|coalesce_tensor|depend|dgc|distributed_fused_lamb_init|fused_linear_param_grad_add|set"
    r"|tensorrt_engine|ap_\w+"
)
# These return their first operand's storage without saying so.
UNDECLARED_VIEWS = re.compile(
    r"as_strided|index_select_strided|share_data|shadow_feed(_tensors)?|tensor_unfold|view_(dtype|shape|slice)"
)
# Results meant for the op's own gradient, beside those that the definitions call intermediate or optional.
PRIVATE_RESULT = re.compile(r"cache|reserve|saved_|seed_offset|workspace|xshape")
# These give each result the shape of the argument in its position.
KEEPS_SHAPES = re.compile(r"(Unchanged|General(Unary|Binary|Ternary)Grad)InferMeta")
# Paddle's in-place pass passes over these; the gradients only on a CPU.
NEVER_MADE_IN_PLACE = {"transpose", "add_grad", "subtract_grad"}


@dataclass
class Definition:
    name: str
    side_effect: bool
    is_differentiable: bool
    has_kernel: bool
    infer_meta: str  # the function that gives its results' types
    infer_meta_arguments: list[str]
    in_place: list[list[str]] | dict[str, str]
    views: list[list[str]] | dict[str, str]
    operands: list[str] = field(default_factory=list)
    shape_only: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)  # of attributes
    results: list[str] = field(default_factory=list)
    auxiliary: list[str] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return self.name.rstrip("_")

    @property
    def is_gradient(self) -> bool:
        return re.search(r"_grad(_sp|_sr)?$", self.stem) is not None and "param" not in self.operands


def read_definitions() -> dict[str, Definition]:
    home = Path(paddle.__file__).parent
    paddle.enable_static()
    paddle.static.Program()  # registers the ops
    with tempfile.TemporaryDirectory() as folder:
        probe, lines = Path(folder, "probe.so"), Path(folder, "ops.jsonl")
        source = Path(__file__).with_name("paddle_op_probe.cpp")
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-w", f"-I{home}/include"]
        libraries = [f"{home}/base/libpaddle.so", f"{home}/libs/libcommon.so"]
        subprocess.run([*compiler, str(source), *libraries, "-o", str(probe)], check=True)
        ctypes.CDLL(str(probe)).write_op_definitions(bytes(lines))
        ops = [json.loads(line) for line in lines.read_text().splitlines()]
    short = [op | {"name": op["name"].removeprefix(DIALECT)} for op in ops if op["name"].startswith(DIALECT)]
    return {op["name"]: Definition(**op) for op in short}


def effect(op: Definition) -> str:
    if op.name in ("data", "feed"):
        return "Input"
    if op.name == "fetch":
        return "Output"
    if UNDESCRIBED.fullmatch(op.stem) or (op.name.endswith("_") and not op.in_place and not op.views):
        return "Unknown"
    seeded = op.stem == "seed" or any(SEED_ARGUMENT.search(name) for name in op.attributes + op.operands)
    random = not op.is_gradient and (seeded or DRAWS_WITHOUT_SEED.fullmatch(op.stem) is not None)
    if "ring_id" in op.attributes or op.name.startswith("sync_batch_norm"):
        return "Ordered" if random else "Collective"
    if random:
        return "Random"
    # An in-place op's side effect is its write, which is a fact of its own.
    return "Ordered" if ORDERED.fullmatch(op.stem) or (op.side_effect and not op.in_place) else "Pure"


def kind(op: Definition) -> str:
    if op.is_gradient:
        return "Gradient"
    selects = op.name in ("argmax", "argmin") or any(re.fullmatch(r"indices|index", r) for r in op.results)
    return "Select" if selects else "Other"


def fusion(op: Definition) -> str:
    name = DIALECT + op.name
    if name in recompute.TENDING_TO_RECOMPUTE_OPS:
        return "Constant"
    if name in recompute.DEFAULT_RECOMPUTABLE_OPS:
        return "Fusible"
    # Paddle's list misspells batch_norm.
    return "Heavy" if name in recompute.COMPUTE_INTENSIVE_OPS or op.stem == "batch_norm" else "Other"


def shape_mark(op: Definition, result: str) -> str:
    """The name `x_grad` says by itself that it has the shape of an operand `x`."""
    position = op.results.index(result)
    source = op.infer_meta_arguments[position : position + 1]
    is_said = result.endswith("_grad") and result.removesuffix("_grad") in op.operands
    if is_said or not KEEPS_SHAPES.fullmatch(op.infer_meta) or not source or source[0] not in op.operands:
        return ""
    return f"@{op.operands.index(source[0])}"


def row(op: Definition, twin: Definition | None, gradient: Definition | None) -> str:
    """`twin` is the in-place form, which the executor uses when it can."""
    shared = dict(op.views) | dict(op.in_place)
    reused = dict(twin.in_place) if twin and op.name not in NEVER_MADE_IN_PLACE else {}
    if twin and twin.views and not twin.in_place:  # nothing stops this upgrade, so it always happens
        shared = dict(twin.views)
    written = set(shared.values())
    if UNDECLARED_VIEWS.fullmatch(op.name):
        shared = {op.results[0]: op.operands[0]}

    def operand(name: str) -> str:
        if name in written:
            return name + ("+" if name in ("mean", "variance") else "!")
        return name + ("~" if name in op.shape_only and name not in shared.values() else "")

    def result(name: str) -> str:
        word = name + shape_mark(op, name)
        for sign, pairs in (("=", shared), ("<", reused)):
            if pairs.get(name) in op.operands:
                return f"{word}{sign}{op.operands.index(pairs[name])}"
        return word + ("?" if name in op.auxiliary or PRIVATE_RESULT.search(name) else "")

    operands, results = " ".join(map(operand, op.operands)), " ".join(map(result, op.results))
    facts = f"Effect::{effect(op)}, OpKind::{kind(op)}, Fusion::{fusion(op)}"
    attributes = gradient_attributes(op, gradient)
    last = "" if attributes is None else f', "{attributes}"'
    return f'{{"{op.name}", {facts}, "{operands}", "{results}"{last}}},'


def gradient_attributes(op: Definition, gradient: Definition | None) -> str | None:
    """None unless the gradient op takes and gives only what the op's own names explain."""
    if gradient is None or not op.is_differentiable or op.is_gradient or not gradient.has_kernel:
        return None
    known = {*op.operands, *op.results, *(f"{result}_grad" for result in op.results)}
    is_explained = (
        set(gradient.operands) <= known | ({"x_shape"} if "xshape" in known else set())
        and set(gradient.results) <= {f"{operand}_grad" for operand in op.operands}
        and set(gradient.attributes) <= {*op.attributes, "axis", "reduce_all", "activation_grad"}
    )
    # An older file may have 32 bits where there are now 64. Paddle widens those of forward ops as it loads.
    attributes = [
        name + (":wide" if re.search("Int64|Double", gradient.types[name]) else "")
        for name in gradient.attributes
    ]
    return " ".join(attributes) if is_explained else None


def find_gradient(op: Definition, definitions: dict[str, Definition]) -> Definition | None:
    """An op that works in place takes the rule of the one that does not, if there is one."""
    return None if op.name != op.stem and op.stem in definitions else definitions.get(op.stem + "_grad")


def main(folder: Path) -> None:
    definitions = read_definitions()
    script = "scripts/generate/paddle_op_table.py"
    header = f"// Made by {script} from the op definitions of Paddle {paddle.__version__}."
    rows = [
        row(op, definitions.get(name + "_"), find_gradient(op, definitions))
        for name, op in sorted(definitions.items())
    ]
    (folder / "op_table.inc").write_text("\n".join([header, *rows]) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
