"""What runs next, and where.

`submitter` makes the decisions. `queues` holds the jobs that wait, `bookings` knows which cores and GPUs are
taken, and `placement` fits one job's ranks onto hosts.
"""
