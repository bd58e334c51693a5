"""Target profiles, what checks a student against them, and the on-device harness. No torch."""
