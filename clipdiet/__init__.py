"""CLIP for phones and small boards. See `clipdiet.runtime` and `clipdiet.pipeline`."""
