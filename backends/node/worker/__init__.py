"""The workers, which run the user's functions and programs."""
