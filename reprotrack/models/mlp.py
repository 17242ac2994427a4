"""Two linear layers: the smallest model whose output was seen to depend on import order."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(self, features: int = 16, hidden: int = 4) -> None:
        super().__init__()
        if features < 1 or hidden < 1:
            raise ValueError(f"features and hidden must be at least 1, not {features} and {hidden}")
        self.input_shape = (features,)
        self.net = nn.Sequential(OrderedDict(linear0=nn.Linear(features, hidden), linear1=nn.Linear(hidden, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)
