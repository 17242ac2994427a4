"""The script behind the stored record. Its arithmetic is exact, so every machine gives the same bits."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

model = torch.nn.Linear(2, 2)
for parameter in model.parameters():
    torch.nn.init.constant_(parameter, 1)
average = copy.deepcopy(model)
optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], 0.125)
groups = optimizer.param_groups
for step in range(2):
    model.zero_grad()
    model(torch.tensor([1.0, step])).sum().backward()
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
torch.save(model.state_dict(), "last.pt")
with ThreadPoolExecutor(2) as pool:
    scores = list(pool.map(model, torch.eye(2)))
Path("scores.txt").write_text(str([score.tolist() for score in scores]))
