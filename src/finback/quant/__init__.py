"""Weight encodings, such as int4, FP8 and GGUF's types, and the quantisers that produce them."""
