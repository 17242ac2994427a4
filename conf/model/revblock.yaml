_target_: reprotrack.models.revblock.RevNet
blocks: 4
channels: 16
image_size: 16
