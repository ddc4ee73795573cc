"""Every check, with the most valuable first, since time on a GPU may run out."""

import sys
from pathlib import Path

from gpu_check.runner import Check


def all_checks(device: str, unpacked: Path) -> list[Check]:
    """`unpacked` holds the programs and the runtime's cases."""

    def check(module: str, function: str, *arguments: str, seconds: int = 180, alone: bool = False) -> Check:
        command = [sys.executable, "-u", "-X", "faulthandler", "-m", "gpu_check.call", module, function]
        return Check(":".join([function, *arguments]), [*command, device, *arguments], seconds, alone)

    def runtime(function: str, *arguments: str, alone: bool = False) -> Check:
        return check("runtime", function, *arguments, seconds=120, alone=alone)

    attention_kernels = ("cudnn", "flash", "efficient")
    models = ("mlp", "resnet", "transformer")
    cases = [line.split()[0] for line in (unpacked / "cases/cases.txt").read_text().splitlines()]
    return [
        check("one_line", "machine"),
        check("one_line", "first_example"),
        check("one_line", "bits_of_fit"),
        *(check("one_line", "attention_with_dropout", kernel) for kernel in attention_kernels),
        check("llama", "llama_eager", alone=True),
        check("llama", "llama_fit_out_of_memory", alone=True),
        check("streaming", "bits_of_streaming", alone=True),
        *(
            check("streaming", "larger_than_the_gpu", way, seconds=300, alone=True)
            for way in ("fit", "fsdp2")
        ),
        check("llama", "llama_checkpointing", alone=True),
        check("llama", "llama_fit_in_a_quarter", alone=True),
        check("llama", "llama_fit_compiled", "25", seconds=420, alone=True),
        check("llama", "llama_compiled_chunked_loss", seconds=420, alone=True),
        check("llama", "llama_compiled_checkpointing", seconds=420, alone=True),
        check("llama", "llama_compiled", seconds=420, alone=True),
        check("llama", "llama_fit_compiled", "75", seconds=420, alone=True),
        check("llama", "llama_fit_at_checkpointings_peak", alone=True),
        *(check("one_line", "stock_model_with_dropout", name) for name in ("bert", "gpt2", "t5")),
        check("files", "bits_with_dropout"),
        check("files", "bits_of_updates"),
        *(check("files", "micro_batches", kernel) for kernel in attention_kernels),
        check("files", "attention_by_heads"),
        check("files", "dgc_without_waiting"),
        *(runtime("beside_cpu", name) for name in (*models, "loop")),
        *(runtime("bits_after_passes", name) for name in models),
        *(runtime("case", name) for name in cases),
        runtime("two_ranks"),
        check("one_line", "training_out_of_memory", alone=True),
        check("files", "peaks_and_times", alone=True),
        check("files", "smaller_gpu", alone=True),
        runtime("offload_overlap", alone=True),
    ]
