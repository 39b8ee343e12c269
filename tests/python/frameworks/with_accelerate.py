"""Accelerate, with a loop of the user's."""

import common
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = common.tiny_llama()
model, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), 0.01),
    torch.utils.data.DataLoader(common.samples(), common.BATCH),
)
losses = []
for batch in batches:
    optimizer.zero_grad()
    accelerator.backward(loss := model(**batch).loss)
    optimizer.step()
    losses += accelerator.gather(loss.detach()).tolist()
common.report(losses)
accelerator.end_training()
