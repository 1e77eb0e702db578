"""The operations that models are made of, and passes over them that know no family."""
