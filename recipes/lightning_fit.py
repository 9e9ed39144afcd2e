"""Lightning fits with validation, clipping and checkpoints, and resumes from the last one."""

import json

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

seen = {"losses": [], "validation": []}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64, 3),
        )

    def loss(self, batch, kind):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log(kind, loss)
        seen[kind].append(loss.item())
        seen["device"] = loss.device.type
        return loss

    def training_step(self, batch):
        return self.loss(batch, "losses")

    def validation_step(self, batch):
        self.loss(batch, "validation")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(8, 1, 6, 6), torch.randint(3, (8,))), batch_size=4)
checkpoint = None
for epochs in (1, 2):
    trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=1.0, logger=False)
    trainer.fit(Classifier(), loader, loader, ckpt_path=checkpoint)
    checkpoint = trainer.checkpoint_callback.best_model_path
print(json.dumps(seen))
