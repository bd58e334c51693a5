"""What each command does, as one function in the module of its name."""
