"""Kits: a model with the C library and a platform's glue, ready to drop into an app's project."""
