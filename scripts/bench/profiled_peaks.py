"""How near to its budget a step's peak is in stock Paddle, planned without a profile and with one.

    scripts/bench/run profiled_peaks [MODEL ...]

The status is 1 unless each peak with a profile is within 10% of the budget.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import graphopt
import graphopt.paddle
from paddle_memory import MIB, working_peaks
from paddle_zoo import JOBS, make_job


def measure(name: str, folder: Path) -> bool:
    job, state, planned, profile = (
        make_job(name),
        folder / "model",
        folder / "planned.json",
        folder / "profile.json",
    )
    path, batch = job.save(state), {"x": job.x.numpy(), "y": job.y.numpy()}
    plain = statistics.median(working_peaks(graphopt.paddle.load(path, state), batch))
    budget, shares = int(plain / 2), []
    for flags in ([], [f"--profile={profile}"]):
        graphopt.rewrite(path, planned, f"fit{{budget={budget}}}", flags=flags)
        trainer = graphopt.paddle.load(planned, state)
        shares.append(statistics.median(working_peaks(trainer, batch, 5)) / budget)
        if not flags:
            trainer.write_profile(profile, batch)
    predicted = graphopt.stats(path)["peak_bytes"]
    sizes = " | ".join(f"{size / MIB:.0f}" for size in (predicted, plain, budget))
    print(f"| {name} | {sizes} | {shares[0]:.2f} | {shares[1]:.2f} |", flush=True)
    return abs(shares[1] - 1) <= 0.1


if __name__ == "__main__":
    if strays := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"there is no model {min(strays)}; there are {', '.join(JOBS)}")
    print(
        "| Model | Predicted MiB | Measured MiB | Budget | Peak over budget | With a profile |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        are_near = [measure(name, Path(scratch)) for name in sys.argv[1:] or JOBS]
    sys.exit(int(not all(are_near)))
