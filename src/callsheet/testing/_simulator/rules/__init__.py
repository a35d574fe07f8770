"""The invariants. Each raises `Broken` with its name, and shrinking keeps to that, to stay with one bug.

`tasks`, `attempts`, `causes` and `waiting` look at one state, so `walk` checks them too. `timing`,
`scheduling` and `observing` follow a whole run. They state what must hold in the plainest way, and share no
code with the actors that they judge.
"""
