"""Setting a worker up as the application's script has set itself up."""
