defaults:
  - default
  - _self_

tf32: true
cudnn_deterministic: false
cudnn_benchmark: true
