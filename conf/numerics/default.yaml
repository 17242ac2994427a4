dtype: float32  # of parameters and data: float32, float64, bfloat16 or float16
autocast: null  # bfloat16 or float16
tf32: false
cudnn_deterministic: true
cudnn_benchmark: false
deterministic_algorithms: false
threads: null  # null leaves torch's own choice
import_order: torch_only  # or torch_first, cupy_first
