"""verify on a GPU, through the command, with the kernels that float64 does not have."""

import pytest

from tests.support.commands import record, reprotrack_json, write

pytestmark = pytest.mark.cuda

SCRIPT = """
import sys, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in sys.argv

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.rnn = nn.Conv1d(32, 64, 3), nn.BatchNorm1d(64), nn.LSTM(64, 64, batch_first=True)
        self.norm, self.qkv = nn.LayerNorm(64, eps=1e-6 if "epsilon" in sys.argv else 1e-5), nn.Linear(64, 192)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(64, 8)

    def forward(self, x):
        x = self.drop(self.norm(self.rnn(self.bn(self.conv(x)).relu().mT)[0]).float())
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 if "dropout" in sys.argv else 0)
        x = x.transpose(1, 2).flatten(2).flatten(0, 1).float()
        pooled = x.new_zeros(16, 64).index_add_(0, torch.arange(len(x), device="cuda") % 16, x)  # by atomic additions
        return self.head(pooled / 64)

model = Model().cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused="fused" in sys.argv)
scaler = torch.amp.GradScaler(init_scale=1024.0, enabled="float16" in sys.argv)
for step in range(3):
    x, y = torch.randn(16, 32, 66).cuda(non_blocking=True), torch.randint(8, (16,), device="cuda")
    with torch.autocast("cuda", torch.float16, enabled="float16" in sys.argv):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def verified(baseline, candidate):
    write("train.py", SCRIPT)
    record("a", "train.py", *baseline)
    record("b", "train.py", *candidate)
    found = reprotrack_json("verify", "a", "b", "--yes")
    print(found)
    return found


def test_a_nondeterministic_run_is_rounding_against_itself():
    found = verified([], [])
    assert found["judgement"] == "rounding"
    assert "does not repeat bit for bit" in found["notes"][0]


def test_tf32_is_told_as_what_it_is():
    found = verified([], ["tf32"])
    assert (found["judgement"], found["rounding"]["candidate_format"]) == ("rounding", "TF32")
    assert "The candidate multiplies in TF32" in found["summary"]


def test_mixed_precision_with_a_scaler_and_a_fused_optimizer_is_rounding():
    assert verified([], ["float16", "fused"])["judgement"] == "rounding"


def test_an_epsilon_shows_beneath_mixed_precision():
    found = verified([], ["float16", "epsilon"])
    assert (found["kind"], found["first"]["site"]) == ("mathematics", "norm")


def test_dropout_inside_fused_attention_is_undecided():
    found = verified(["dropout"], ["dropout", "fused"])
    assert (found["judgement"], "random numbers" in found["summary"]) == ("undecided", True)
