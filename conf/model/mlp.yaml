_target_: reprotrack.models.mlp.MLP
features: 16
hidden: 4
