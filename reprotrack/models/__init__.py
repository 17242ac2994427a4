"""The MLP and the RevBlock network."""
