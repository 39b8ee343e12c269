"""DeepSpeed, with ZeRO's stages 1, 2 and 3 in turn."""

import common
import deepspeed
import torch

deepspeed.init_distributed()
losses = []
for stage in 1, 2, 3:
    model = common.tiny_llama()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 0.01),
        config={
            "train_micro_batch_size_per_gpu": common.BATCH,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 10_000,
                "allgather_bucket_size": 10_000,
                "stage3_param_persistence_threshold": 0,
            },
        },
    )
    for batch in common.own_batches():
        loss = engine(**{name: rows.to(engine.device) for name, rows in batch.items()}).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
common.report(losses)
