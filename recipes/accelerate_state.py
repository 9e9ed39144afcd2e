"""A loop for `accelerate launch` that saves its state, and goes back to it."""

import json

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
accelerator = Accelerator()
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = DataLoader(TensorDataset(torch.randn(12, 8), torch.randn(12, 1)), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


def epoch():
    losses = []
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


first = epoch()
accelerator.save_state("state")
second, noise = epoch(), torch.rand(4, device=accelerator.device)
accelerator.load_state("state")
torch.testing.assert_close(epoch(), second, rtol=1e-5, atol=0)
assert torch.equal(torch.rand(4, device=accelerator.device), noise)
print(json.dumps({"device": next(model.parameters()).device.type, "losses": first + second}))
