"""Writes docs/coverage.md, from the runtime's list of ops and all of PyTorch's OpInfo samples.

    PYTHONPATH=tests/support .venv/bin/python scripts/generate/op_coverage.py

It takes about three minutes, and fails if a result is wrong.
"""

import re
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import torch

from aten_calls import Call, faults
from graphopt._core.executable import runnable_ops
from op_samples import core_ops, has_lowering, rows_of_ops_without_rule, sampled_calls

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"

# What paddle.decomposition.decompose leaves of a program, by paddle/fluid/primitive/base/primitive_ops.h.
PADDLE_PRIMITIVES = """
abs add arange assign bitwise_and bitwise_not bitwise_or bitwise_xor cast concat cos cumsum divide
elementwise_pow equal erf exp expand floor full full_int_array full_with_tensor gather gather_nd
greater_equal greater_than if increment_ less_equal less_than log logical_and logical_not logical_or
logical_xor matmul max maximum min minimum multiply not_equal pad prod put_along_axis reshape roll scale
scatter scatter_nd_add shape sign sin slice split split_with_num squeeze subtract sum tanh tile
top_p_sampling transpose tril uniform unsqueeze where while
"""

TEMPLATE = """# Which ops run, and which are tiled

`scripts/generate/op_coverage.py` writes this page. `graphopt --list-ops` gives the full names.

## ATen

The calls are those that the OpInfo samples of PyTorch {version} make, forward and backward, in float32, int64
and bool. An op passes if every call gives PyTorch's result: whole numbers exactly, reals within 1e-4 of its
float32 or its float64, and random draws by their distribution. An overload that only tracing calls, such as
`add.Scalar`, gets the arguments of the one that eager mode calls.

| | Overloads | That pass | Calls |
|---|---|---|---|
{core}
{others}

| Does not pass | Core | Why |
|---|---|---|
{shortfalls}

These have lowerings. A star marks those whose gradient op has one too. Many more run by
[decomposition](runtime.md#ops).

{aten}

## Paddle

Of the {primitives} primitives that Paddle decomposes its ops into, all run but {lacking}. These have
lowerings, in place or not:

{paddle}

## Tiling

These ATen ops have no [tiling rule](tiling.md#rules), so their operands and results exist whole.

| Ops | With a rule | Without |
|---|---|---|
{tiling}
"""


def shortfall(op: Any, calls: list[Call], folder: Path) -> str | None:
    """Why an op does not pass all its samples."""
    if not has_lowering(op):
        return "No lowering"
    if not calls:
        return "No OpInfo calls it, so only the project's own case judges it"
    found = [
        fault
        for start in range(0, len(calls), 300)
        for fault in faults(calls[start : start + 300], folder)
        if fault
    ]
    forms = [re.search(r"the op has no kernel for (.*)", fault) for fault in found]
    if not all(forms):
        raise SystemExit(f"{op}: {found[forms.index(None)]}")
    reasons = ", ".join(sorted({form[1] for form in forms if form}))
    return f"{len(found)} of {len(calls)} calls are refused: {reasons}" if found else None


def names_in(prefix: str) -> str:
    """Each op once, whatever its overloads, with a star if a gradient op of its name runs too."""
    names = {name.split(".")[1].rstrip("_") for name in runnable_ops() if name.startswith(prefix)}
    gradients = {name + end for name in names for end in ("_grad", "_backward")} & names
    words = (
        f"`{name}`" + "\\*" * bool({f"{name}_grad", f"{name}_backward"} & names) for name in names - gradients
    )
    return textwrap.fill(", ".join(sorted(words)), 120)


def main() -> None:
    calls, core = sampled_calls(), core_ops()
    others = [op for op in calls if op not in core]
    with tempfile.TemporaryDirectory() as folder:
        short = {op: why for op in core + others if (why := shortfall(op, calls.get(op, []), Path(folder)))}
    primitives = PADDLE_PRIMITIVES.split()
    lacking = [name for name in primitives if f"pd_op.{name}" not in runnable_ops()]

    def row(title: str, ops: list[Any]) -> str:
        passing = sum(op not in short for op in ops)
        count = sum(len(calls.get(op, [])) for op in ops)
        return f"| {title} | {len(ops)} | {passing} ({passing / len(ops):.1%}) | {count:,} |"

    page = TEMPLATE.format(
        version=torch.__version__.split("+")[0],
        core=row("Core ATen", core),
        others=row("Others with a lowering", others),
        shortfalls="\n".join(
            f"| `{op}` | {'yes' if op in core else 'no'} | {why} |" for op, why in short.items()
        ),
        aten=names_in("aten."),
        primitives=len(primitives),
        lacking=", ".join(f"`{name}`" for name in lacking),
        paddle=names_in("pd_op."),
        tiling="\n".join(rows_of_ops_without_rule()),
    )
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
