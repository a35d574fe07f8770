"""The node agent, which starts, watches and ends workers. It runs no user code."""
