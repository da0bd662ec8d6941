"""GGUF, llama.cpp's format. A file is presented as the checkpoint that it was converted from."""
