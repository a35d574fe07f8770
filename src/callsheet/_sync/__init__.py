"""Using a runtime without `async`."""
