"""What the programs here share. Like them, it knows nothing of muster."""

import json
import os

import torch
import torch.distributed as dist

STEPS, BATCH, LENGTH, VOCABULARY = 5, 4, 16, 128


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **shape))


def samples():
    """Enough for every step on every rank."""
    count = STEPS * BATCH * int(os.environ["WORLD_SIZE"])
    rows = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def own_batches():
    rows = samples()[dist.get_rank() :: dist.get_world_size()]
    return torch.utils.data.DataLoader(rows, BATCH)


def report(losses):
    """Rank 0 prints its losses, and where the class of its default group's backend comes from."""
    if dist.get_rank() == 0:
        world = dist.group.WORLD
        backend = type(world._get_backend(world._device_types[0])).__module__
        print("\nRESULT", json.dumps({"backend": backend, "losses": list(map(float, losses))}))
