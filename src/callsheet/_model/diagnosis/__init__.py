"""From the evidence about each rank to one root cause, and the words in which the user is told.

`hints` picks a program's likeliest error out of its output. `evidence` turns all that is known about one rank
into its `Failure`. `blame` compares the ranks' failures and chooses the root cause. `wording` makes a message
and an exception of that verdict.

The errors that `hints` knows are a table in `rules`, on the scale in `weights`. It cuts the output into
`blocks`, has `search` find the rules in each, and leaves the lines around a match to `messages` and
`tracebacks`.
"""
