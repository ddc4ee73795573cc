"""What one training step allocates in stock Paddle, by Paddle's own allocator statistics.

    scripts/bench/run paddle_peak [MODEL [PIPELINE ...]]

It prints predicted and measured peaks, with and without file order, for mlp, resnet or transformer.
"""

import sys
import tempfile
from pathlib import Path

import graphopt
import graphopt.paddle
import paddle_models
from paddle_memory import MIB, working_peaks

PIPELINES = [
    "recompute",
    "recompute{fences=false}",
    "recompute{dropout=seed}",
    "auto-recompute",
    "fit{budget=35%}",
]


def main(name: str, pipelines: list[str]) -> None:
    model = paddle_models.build(paddle_models.MODELS[name])
    print(
        "| Passes | Modelled time | Predicted MiB | Measured MiB | Without the flag |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        prefix, rewritten = Path(folder, name), Path(folder, "rewritten.json")
        original = model.save(prefix)
        for passes in ["", *pipelines]:
            report = graphopt.rewrite(original, rewritten, passes)
            added = report["after"]["seconds"] / report["before"]["seconds"] - 1
            cells = [
                f"`{passes}`" if passes else "none",
                f"{added:+.1%}",
                f"{report['after']['peak_bytes'] / MIB:.1f}",
            ]
            for in_order in (True, False):
                trainer = graphopt.paddle.load(rewritten, prefix)
                trainer.keeps_file_order = in_order
                peaks = sorted(working_peaks(trainer, model.batch(0), 5))
                cells.append(f"{peaks[2] / MIB:.1f} ({peaks[0] / MIB:.1f} to {peaks[-1] / MIB:.1f})")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "transformer", sys.argv[2:] or PIPELINES)
