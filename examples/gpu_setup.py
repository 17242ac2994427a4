"""Is the GPU set up at all? Choosing a device, seeing where things live, and the error from mixing two.

With --mix that error ends the script, so that `reprotrack run` can name the module in which it happened.
"""

import subprocess
import sys

import torch

from reprotrack.models.mlp import MLP

count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(f"GPUs: {count}")
for index in range(count):
    print(f"  cuda:{index} is {torch.cuda.get_device_name(index)}")

device = torch.device(f"cuda:{count - 1}" if count else "cpu")
model = MLP().to(device)
batch = torch.randn(10, 16, device=device)
print(f"The model is on {next(model.parameters()).device}, and its output on {model(batch).device}.")

# Without a GPU, torch's data-less meta device stands in as the second one.
stray = batch.cpu() if count else batch.to("meta")
if "--mix" in sys.argv:
    model(stray)
try:
    model(stray)
except RuntimeError as error:
    print(f"An input on {stray.device} gives: {error}")
if not count:
    print("Not shown: a GPU. The doctor says why there is none.")
sys.stdout.flush()
sys.exit(subprocess.run([sys.executable, "-m", "reprotrack", "doctor"], check=False).returncode)
