"""Puts records, and the answers found about them, into MLflow: while a run trains, or at any time afterwards."""
