"""What the application knows about the user's own code, for sending it and for fingerprinting it.

A script's functions travel as code. A module's are imported by the worker, which must then have the same
source, and the changes that the application has made since it imported that source.

Which code there is:
origins      which modules are the user's
catalog      the source of each, as the application has it
edited       a module whose file changed before it could be read

What one file's text says:
trees        parsing, and small questions about syntax trees
syntax       what the file defines, reads and writes
literals     the values that it spells out
caches       which of its variables only remember results
changes      what its code may change

What a task reaches:
discovery    the pickler that notes which modules a value leads into
reach        from there, every definition and variable that a task can get to
statements   the same, through source alone
definitions  finding a function inside its decorators

A package that is too large to walk:
packages     what its files say without being parsed
inventory    which of its members may be state
contents     telling quickly that none of that state has changed

What travels:
provenance   whether a variable's value belongs to its process
changers     whether any of the user's code is seen to change it
variables    from those two, whether it travels
carrying     packing the variables that do
"""
