defaults:
  - default
  - _self_

deterministic_algorithms: true
threads: 1
