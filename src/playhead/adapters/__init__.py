"""PEFT adapters: from their files to patches on a graph's modules."""
