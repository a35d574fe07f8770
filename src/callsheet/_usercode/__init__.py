"""What the application knows about the user's own code, for sending it and for fingerprinting it.

A script's functions travel as code. A module's are imported by the worker, which must then have the same
source, and the changes that the application has made since it imported that source.

origins     which modules are the user's
catalog     the source of each, as the application has it
syntax      what one source file defines, reads and writes
caches      which of its variables only remember results
provenance  whether a variable's value belongs to its process, and whether other code assigns it
discovery   the pickler that notes which modules a value leads into
reach       from there, every definition and variable that a task can get to
statements  the same, through source alone
definitions finding a function inside its decorators
edited      a module whose file changed before it could be read
carrying    packing what travels
variables   for one such variable, whether it travels
"""
