defaults:
  - default
  - _self_

autocast: bfloat16
