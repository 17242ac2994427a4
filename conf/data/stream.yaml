_target_: reprotrack.models.batches.stream
batch_size: 10
noise: 0.1
