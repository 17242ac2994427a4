"""Proving a cause by rerunning.

explain.py is the way in. stages.py decides which trials to run and fills in the findings; conclusion.py turns those
into the answer. search.py, the algorithm at the centre, knows nothing of runs or processes.
"""
