# Both models, as train.py trains them. docs/audit.md describes every key.
#
#   reprotrack audit conf/audit/nightly.yaml --bless -m "first baseline"   # once on each platform
#   reprotrack audit conf/audit/nightly.yaml                               # every night
name: nightly
cwd: ../..
command: python train.py
timeout: 15m

jobs:
  - name: mlp
    overrides: [model=mlp, steps=200]
    matrix:
      optim: [sgd, adam]

  # Run twice, which tells a nondeterministic kernel from a change since the baseline.
  - name: revblock
    overrides: [model=revblock, numerics=strict, steps=20]
    repeats: 2

  - name: revblock-autocast
    overrides: [model=revblock, numerics=mixed, steps=20]
