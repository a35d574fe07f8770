"""What stands behind the monitor: a model of a backend, the real node agent, or a user's backend."""
