"""Several tokens a step: a drafter proposes them, and the model verifies all in one pass.

A draft counts only if it is what the model itself samples there, with its own seeded noise. So the
text is the same whatever is drafted, at any temperature.
"""
