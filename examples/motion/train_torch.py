"""Train a small PyTorch model on the bundled log, and save it as model.pt2."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

WINDOW = 50


class Motion(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(3, 8, 5, 2), nn.ReLU(), nn.Conv1d(8, 16, 5, 2))
        self.classes = nn.Linear(16, 3)

    def forward(self, acceleration):
        return self.classes(self.features(acceleration.transpose(1, 2)).relu().mean(2))


def main():
    log = np.loadtxt(Path(__file__).with_name("log.csv"), np.float32, delimiter=",", skiprows=1)
    x = torch.tensor(log[:, 1:4]).reshape(-1, WINDOW, 3)
    labels = torch.tensor(log[::WINDOW, 4]).long()
    torch.manual_seed(0)
    model = Motion()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    torch.export.save(torch.export.export(model.eval(), (x[:1].clone(),)), "model.pt2")


if __name__ == "__main__":
    main()
