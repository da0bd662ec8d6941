"""The parts of `gpu_check.py`. They import only Playhead, PyTorch, Transformers and their needs."""
