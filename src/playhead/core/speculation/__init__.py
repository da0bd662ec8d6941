"""Guesses at each request's next tokens, for the next step to check. They never change a reply."""
