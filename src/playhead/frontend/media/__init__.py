"""Parts of a prompt that are not text. An encoder turns each into embeddings for the usual step."""
