"""The command that runs many scripts and counts their outcomes. Nothing here depends on a framework."""

import argparse
import ast
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from forking import Crash, in_children
from training_scripts.outcomes import Outcome
from training_scripts.script import Script
from training_scripts.shrinking import shrunk


@dataclass(frozen=True)
class Survey:
    generate: Callable[[int, bool | None], Script]
    judge: Callable[..., Outcome]
    group: int  # scripts for one child

    def _blame(self, script: Script, crash: Crash) -> Outcome:
        [(_, eager)] = in_children(lambda each: self.judge(each, fit=lambda model, **_: model), [[script]])
        if isinstance(eager, Crash):
            return Outcome("invalid", "eager mode crashes", f"in eager mode too, {crash.text}")
        return Outcome("wrong", crash.text, crash.text)

    def _outcomes(
        self, groups: Iterable[Sequence[Script]], options: dict[str, Any], jobs: int = 1
    ) -> Iterator[tuple[Script, Outcome]]:
        cache = os.environ["GRAPHOPT_CACHE"]

        def work(script: Script) -> Outcome:
            # Only neighbours share plans, and storing one takes longer the more files its folder has.
            os.environ["GRAPHOPT_CACHE"] = os.path.join(cache, f"scripts{script.seed // self.group}")
            return self.judge(script, options)

        results = in_children(work, groups, jobs, taints=lambda found: found.verdict == "wrong")
        for script, found in results:
            yield script, self._blame(script, found) if isinstance(found, Crash) else found

    def _show(self, script: Script, options: dict[str, Any], shrinks: bool) -> None:
        def outcome(script: Script) -> Outcome:
            return next(self._outcomes([[script]], options))[1]

        first = outcome(script)
        if shrinks and first.verdict != "right":
            script = shrunk(script, lambda shorter: outcome(shorter).kind == first.kind)
            first = outcome(script)
        print(f"{script}\n# {first.verdict} {first.text}\n", flush=True)

    def _run(self, seeds: range, options: dict[str, Any], jobs: int, lists_refusals: bool) -> bool:
        start = time.monotonic()
        scripts = [self.generate(seed, options.get("exact")) for seed in seeds]
        groups = [scripts[first : first + self.group] for first in range(0, len(scripts), self.group)]
        counts: Counter[str] = Counter()
        kinds: Counter[str] = Counter()
        for script, found in self._outcomes(groups, options, jobs):
            counts.update({found.verdict: 1, "forced": found.is_forced})
            if found.verdict != "right":
                kinds[f"{found.verdict}: {found.kind}"] += 1
            if found.warning:
                kinds[f"right, with a warning: {found.warning}"] += 1
            if found.verdict in ("wrong", "invalid", "refused" * lists_refusals):
                print(f"seed {script.seed}: {found.verdict}: {found.text}", flush=True)
        for kind, count in sorted(kinds.items()):
            print(f"{count:6} {kind}")
        wrong = counts["wrong"] + counts["invalid"]
        print(
            f"{len(seeds)} scripts in {time.monotonic() - start:.0f} s: {counts['right']} right "
            f"({counts['forced']} in less memory than eager mode), {counts['refused']} refused, {wrong} wrong"
        )
        return not wrong

    def main(self, description: str | None, count: int) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--first", type=int, default=0, help="the first seed")
        parser.add_argument("--count", type=int, default=count)
        parser.add_argument("--jobs", type=int, default=1)
        parser.add_argument("--refusals", action="store_true", help="print each refused seed too")
        parser.add_argument(
            "--show", type=int, nargs="+", metavar="SEED", help="print scripts, and their outcomes"
        )
        parser.add_argument("--shrink", action="store_true", help="with --show: only what the outcome needs")
        parser.add_argument(
            "--option",
            type=_option,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="an argument of fit",
        )
        arguments = parser.parse_args()
        options = dict(arguments.option)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GRAPHOPT_CACHE"] = os.environ.get("GRAPHOPT_CACHE") or folder
            for seed in arguments.show or []:
                self._show(self.generate(seed, options.get("exact")), options, arguments.shrink)
            seeds = range(arguments.first, arguments.first + arguments.count)
            sys.exit(
                0 if arguments.show or self._run(seeds, options, arguments.jobs, arguments.refusals) else 1
            )


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
