"""Hooks that note what a script does as it runs.

They are loaded before the script, so they import only what the interpreter has loaded already, and keep raw
observations. `fingerprint` turns those into facts later.
"""
