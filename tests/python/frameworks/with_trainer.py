"""Hugging Face's Trainer."""

import common
import torch
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    use_cpu=not torch.cuda.is_available(),
    per_device_train_batch_size=common.BATCH,
    max_steps=common.STEPS,
    learning_rate=0.01,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(common.tiny_llama(), arguments, train_dataset=common.samples())
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
common.report([*losses, trainer.evaluate(common.samples())["eval_loss"]])
