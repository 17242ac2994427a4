defaults:
  - model: mlp
  - optim: sgd
  - data: stream
  - numerics: default
  - _self_

device: auto  # auto, cpu, cuda or cuda:N
steps: 50
seed: 0
