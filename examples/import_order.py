"""Does the order of two imports change a model's output?

The first of CuPy and torch to be imported can decide which copy of cuBLAS the process gets.
"""

import importlib.util
import json
import subprocess
import sys

other = "cupy" if importlib.util.find_spec("cupy") else "numpy"
command = [sys.executable, "-m", "reprotrack", "doctor", "--modules", other, "--json"]
done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
doctor = json.loads(done.stdout)
orders = [order for order in doctor["import_orders"] if order["output"]]

print("".join(f"{order['modules'][0] + ' first':<16}" for order in orders))
for row in zip(*(order["output"] for order in orders), strict=True):
    print("".join(f"{value:<16.9g}" for value in row))
for finding in doctor["findings"]:
    if finding["id"].startswith("import-order"):
        print(f"{finding['summary']}. {finding['advice']}")
for order in orders:
    for path in order["libraries_added"]:
        print(f"only with {order['modules'][0]} first: {path}")
if other != "cupy" or not any(order["device"] == "cuda" for order in orders):
    print("Not shown: CuPy against torch on a GPU, which needs both CuPy and a GPU.")
sys.exit(done.returncode)
