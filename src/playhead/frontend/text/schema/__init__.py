r"""Turns a JSON schema into a Lark grammar whose every text is valid by that schema.

llguidance's own translation is not exact: it reads numbers as doubles, has no `\/`, has no `\u`
under a pattern, and lets a key that is spelt with an escape pass by its property's schema.
"""
