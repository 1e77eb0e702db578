"""Accuracy on GSM8K (Cobbe et al., 2021), asked and scored as lm_eval does it."""
