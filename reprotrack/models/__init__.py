"""The MLP and the RevBlock network. Importing this package does not import torch; importing its modules does."""
