"""What every search by reruns shares.

A KnobSet makes Recipes from two records. Once the user has accepted what those may run (consent.py), a TrialRunner
counts trials against the budget, and its TrialLauncher starts each behind a shield. The part of a recipe that must be
carried out within the script's process is in observed/trial/.
"""
