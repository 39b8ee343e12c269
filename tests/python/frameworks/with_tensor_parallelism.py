"""transformers' tensor parallelism, on a model that it downloads. Its heads divide by 3."""

import common
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A process group is a set of processes that can exchange data with one another."

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, tp_plan="auto")
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(model.device)
optimizer = torch.optim.SGD(model.parameters(), 0.001, foreach=False)
losses = []
for _ in range(3):
    optimizer.zero_grad()
    (loss := model(tokens, labels=tokens).loss).backward()
    optimizer.step()
    losses.append(loss.item())
common.report(losses)
