"""One writer a format, the bundle, and its verification."""
