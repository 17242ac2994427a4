"""What runs inside a trial's processes.

It obeys the rules for observed code, except that it changes the run on purpose, and ends it where it cannot do as it
was ordered. extension.py is the way in. probe/ is for the trials of `verify` alone.
"""
