"""Who owns which page, and which prefix each page holds. Integers only."""
