"""The simulated application, which uses the runtime's own task table, handles, `map`, futures and cache."""
