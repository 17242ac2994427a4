"""Tells rounding from a fault, by three reruns of each run. verify.py is the way in; docs/verify.md has the method.

reruns.py runs them. rounds.py and pairing.py work out which values correspond. Then mathematics.py, precision.py and
records.py each ask one question, and conclusion.py makes the answer of what they found.
"""
