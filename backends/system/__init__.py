"""The operating system, as the rest of the code needs it."""
