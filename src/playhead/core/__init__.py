"""Decides which tokens run next. It knows no text."""
