"""Fine-tunes a language model with Trainer, in a quarter of the memory that its steps would take.

python docs/examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct TEXT_FILE OUTPUT_FOLDER
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import graphopt.torch

name, text_file, folder = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(name)(Path(text_file).read_text(encoding="utf-8")).input_ids
rows = [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]

model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
graphopt.torch.fit(model, budget="25%")  # on a card, leave the budget out

settings = TrainingArguments(
    folder, per_device_train_batch_size=4, max_steps=3, logging_steps=1, report_to="none"
)
trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
trainer.save_model()
print(graphopt.torch.report(model))
