"""Setting a worker up as the application's script has set itself up.

A worker never runs the script, so whatever the script did to its own process has to be done here, and
whatever a task does to the worker's has to be undone before the next.

script_setup  the one object through which a worker does all of this
imports       the user's modules, from the texts that the application has
module_state  the variables of those modules that the application has changed
modes         logging, warnings and numeric modes
randomness    keeping tasks' random numbers apart
script_names  finding the script's functions and classes under `__main__`
"""
