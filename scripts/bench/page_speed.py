"""How quickly the page of `--report` opens and follows the pointer, for a small program and a large one."""

import re
import subprocess
import tempfile
from pathlib import Path

from browser import page_after
from graphopt._core.executable import find_program
from large_programs import write_step

# Asking for a height makes the browser lay the page out.
TIMING = """
document.body.offsetHeight;
const opened = performance.now(), canvas = byId("before"), box = canvas.getBoundingClientRect();
for (let i = 0; i < 100; i++) {
  canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: box.left + box.width * i / 100}));
  document.body.offsetHeight;
}
const move = (performance.now() - opened) / 100;
document.title = `opens in ${opened.toFixed(0)} ms, and follows the pointer in ${move.toFixed(1)} ms`;
"""


def main() -> None:
    for ops in (500, 50_000):
        with tempfile.TemporaryDirectory() as name:
            page = Path(name, "report.html")
            write_step(Path(name, "in.json"), "chain", ops)
            words = [find_program(), "--passes=recompute", "in.json", "out.json", f"--report={page}"]
            subprocess.run(words, cwd=name, capture_output=True, check=True)
            [timing] = re.findall("<title>(.*)</title>", page_after(page, TIMING))
            print(f"{ops} ops: {page.stat().st_size / 2**20:.1f} MiB, {timing}")


if __name__ == "__main__":
    main()
