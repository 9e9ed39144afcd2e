"""Tell sine, square and sawtooth waves apart. Plain PyTorch: no opshim and no download.

opshim audit examples/classifier.py
opshim run --emulate directml examples/classifier.py
"""

import argparse

import torch
from torch import Tensor, nn


class WaveClassifier(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(1, width, 8, stride=8), nn.GELU())
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 3)

    def forward(self, waves: Tensor) -> Tensor:
        states, _ = self.lstm(self.features(waves).transpose(1, 2))
        return self.head(states.mean(1))


def make_batch(size: int = 64) -> tuple[Tensor, Tensor]:
    phase = torch.linspace(0, 3, 64) + torch.rand(size, 1)
    sine = torch.sin(2 * torch.pi * phase)
    shapes = torch.stack([sine, sine.sign(), 2 * phase.frac() - 1], dim=1)
    labels = torch.randint(3, (size,))
    waves = shapes[torch.arange(size), labels] + 0.1 * torch.randn(size, 64)
    return waves.unsqueeze(1), labels


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = WaveClassifier().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        waves, labels = make_batch()
        loss = nn.functional.cross_entropy(model(waves.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    waves, labels = make_batch(256)
    with torch.no_grad():
        guesses = model(waves.to(device)).argmax(1).cpu()
    print(f"accuracy {(guesses == labels).float().mean():.0%}")


if __name__ == "__main__":
    main()
