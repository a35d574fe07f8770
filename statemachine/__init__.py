"""State tables, and nothing else: which moves a task, an attempt, a worker and a connection may make."""
