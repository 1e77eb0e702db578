"""Several tokens a step: a drafter guesses, and the model checks all guesses in one pass.

A draft counts only if it is what the model itself draws there, with its own seeded noise. So the
text is the same whatever is drafted, at any temperature.
"""
