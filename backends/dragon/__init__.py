"""The Dragon backend: on each node, a Dragon process that relays between its queue and an ordinary agent.

    application                                                    each node
    DragonBackend - AgentConnection - DragonTransport == queues == DragonRelay - socket - agent - workers

The agent forks its workers, so it can have neither threads nor Dragon in it. That is why there is a relay.
Only `calls` imports Dragon, and nothing that imports `calls` is loaded on the application's loop.
"""
