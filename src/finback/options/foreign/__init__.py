"""Other tools' flags and fields, translated into Finback's options."""
