"""All that runs in the user's process. It only writes a run folder.

It imports the standard library, xxhash, and those modules of `facts`, `numerics` and `schema` that do the same. torch,
numpy, MLflow and Hydra are reached through `sys.modules` once the script has loaded them, because import order is one
of the causes being hunted. It draws from no generator, starts no CUDA, and raises nothing into the script.
"""
