"""Weight encodings and quantisers, as functions of arrays."""
