"""Running the actors on the application's event loop."""
