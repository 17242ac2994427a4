"""torch brings a cuDNN and the system has another. Which one is in use, and does each work?"""

import json
import subprocess
import sys

done = subprocess.run([sys.executable, "-m", "reprotrack", "doctor", "--json"], stdout=subprocess.PIPE, check=False)
doctor = json.loads(done.stdout)
copies = [copy for copy in doctor["libraries"] if copy["library"] == "cudnn"]

print(f"Copies of cuDNN: {len(copies)}")
for copy in copies:
    handle = {True: "created and destroyed", False: f"failed: {copy['problem']}", None: "not tried"}[copy["works"]]
    print(f"{copy['version'] or 'unknown version'}  {copy['path']} ({copy['origin']})")
    print(f"  loaded by: {', '.join(copy['loaded_by']) or 'nothing'}; handle: {handle}")
for finding in doctor["findings"]:
    if finding["id"].startswith("lib.cudnn"):
        print(f"{finding['summary']}. {finding['advice']}")
if len(copies) < 2:
    print("Not shown: two copies side by side.")
if all(copy["works"] is None for copy in copies):
    print("Not shown: a working handle, which needs cuDNN and a GPU.")
sys.exit(done.returncode)
