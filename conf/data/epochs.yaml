_target_: reprotrack.models.batches.epochs
batch_size: 10
noise: 0.1
examples: 200
