"""How each family takes an image: the size that it is scaled to, and the tokens that stand for it.

This is arithmetic on the configs, with no PyTorch, so a prompt is laid out and checked before any
image is decoded. `frontend/media/towers.py` runs the vision towers.
"""
