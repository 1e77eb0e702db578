"""Turns tokens into a reply: parsing, events, limits on thinking, stop strings, grammars, votes."""
