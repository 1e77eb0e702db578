"""Speculative decoding: a drafter proposes several tokens, and the model verifies them in one pass.

A draft is accepted only if the model itself samples that token there, with its own seeded noise. So
the text is the same whatever is drafted, at any temperature.
"""
