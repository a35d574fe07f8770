"""The application's side of any node agent."""
