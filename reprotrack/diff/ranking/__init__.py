"""Ranks the facts that differ between two runs by how well each would explain their first divergence.

`changes` finds the facts that differ, and `evidence` what the traces show. `rules` is the table that scores the one
against the other: start there. `suspects` puts the scored facts in order.
"""
