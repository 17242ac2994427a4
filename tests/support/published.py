"""Values from public reports."""

# The MLP's first output with seed 0, on an A100 with torch imported first.
MLP_OUTPUT = [
    *(0.23729031, 0.84413356, 0.5424989, 0.24236819, 0.12169194),
    *(0.5741631, 0.5093746, 0.40847313, 0.32745278, 0.31726775),
]
