"""Is this GPU stable under load? First prove that the test notices one flipped bit, then run it for a few seconds."""

import subprocess
import sys

import torch

has_gpu = torch.cuda.is_available()
small_on_the_cpu = ["-i", "-1", "-bs", "2", "--blocks", "4", "--channels", "16", "--size", "32"]
work = ["-i", "0"] if has_gpu else small_on_the_cpu

for mode in (["--self-test"], ["-t", "0.05"]):
    print("$ reprotrack soak", *work, *mode, flush=True)
    done = subprocess.run([sys.executable, "-m", "reprotrack", "soak", *work, *mode], check=False)
    if done.returncode:
        sys.exit(done.returncode)
if not has_gpu:
    print("Not shown: a GPU at the full sizes, with its temperature and ECC counts. This was the CPU, at small ones.")
