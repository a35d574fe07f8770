"""What runs on each host: a watchdog, the node agent below it, and the agent's workers.

    application or relay - watchdog - agent - worker - the task's own processes

The last three of ours are subreapers: each becomes the parent of any descendant whose own parent dies. So
no process of a task can escape, and each has exactly one of them to answer for it. A living worker reaps
its task's orphans, the agent kills and reaps those of a dead worker, and the watchdog those of a dead agent.

Nothing here imports anyio or the actors, since the first task waits for the agent's imports.
"""
