"""Two frameworks give other bits for one input. Is that a bug, and which one is right?

Further arguments go to `reprotrack ops`, such as --python jittor=/path/to/bin/python.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "input.npz")
    np.savez(file, x=np.random.default_rng(0).standard_normal((64, 256, 64), np.float32))
    options = ["--op", "sum,exp", "--axis", "1", "--keepdim", "--json", *sys.argv[1:]]
    command = [sys.executable, "-m", "reprotrack", "ops", file, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
if not done.stdout:
    sys.exit(done.returncode)
ops = json.loads(done.stdout)

for case in ops["operations"]:
    print(f"{case['op']}: {case['status']}; nearest the float64 reference: {', '.join(case['nearest'])}")
    for pair in case["pairs"]:
        print(
            f"  {' vs '.join(pair['backends'])}: {pair['differing']:,} of {pair['total']:,} values differ,"
            f" by up to {pair['max_ulp']} ULP ({pair['max_abs']:.1e})"
        )
print(f"{ops['verdict']}: {ops['reason']}")
for backend in ops["backends"]:
    if backend["skipped"]:
        print(f"Not shown: {backend['name']} ({backend['skipped']}).")
sys.exit(done.returncode)
