"""Trains and validates a small network with Lightning, which starts the second rank itself.

RANKWISE_LOG_DIR=logs python lightning_ddp.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(256, 2048), nn.BatchNorm1d(2048), nn.GELU(), nn.Linear(2048, 256)
        )
        self.losses = []

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(rows):
    inputs = torch.randn(rows, 256)
    return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=256, num_workers=1)


if __name__ == "__main__":
    lightning.seed_everything(0)
    model = Regressor()
    trainer = lightning.Trainer(
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader(10_240), loader(1024))
    if trainer.is_global_zero:
        print("losses:", model.losses)
