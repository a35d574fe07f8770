"""From the evidence about each rank to one root cause, and the words in which the user is told."""
