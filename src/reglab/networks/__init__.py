"""The MLP, and the layers that it is made of."""
