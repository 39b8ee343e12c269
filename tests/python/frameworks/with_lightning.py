"""Lightning's DDP strategy."""

import os

import common
import lightning
import torch

losses = []


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.tiny_llama()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        losses.extend(self.all_gather(loss.detach()).tolist())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["WORLD_SIZE"]),
    max_steps=common.STEPS,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Module(), torch.utils.data.DataLoader(common.samples(), common.BATCH))
common.report(losses)
