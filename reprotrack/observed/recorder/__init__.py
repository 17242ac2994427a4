"""Turns a script's module calls, backward passes and optimizer steps into a trace.

hooks.py is where torch calls in. It passes each event to the Recorder, whose two captures choose the tensors and put
their digests into a StepBuffer. A ProcessRecord's background threads write those, and the facts, to the run folder.
"""
