"""The folder that `reprotrack run` puts on PYTHONPATH. It must hold no other module."""
