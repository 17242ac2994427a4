"""The script behind the stored record. Its arithmetic is exact, so every machine gives the same bits."""

import torch

import reprotrack

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
for parameter in model.parameters():
    torch.nn.init.constant_(parameter, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.125)
reprotrack.watch("table", torch.arange(100_000, dtype=torch.int32))
for step in range(3):
    optimizer.zero_grad()
    model(torch.tensor([1.0, step])).sum().backward()
    optimizer.step()
