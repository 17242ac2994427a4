"""Checks of the machine and its libraries: doctor, soak and ops."""
