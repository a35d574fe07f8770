"""Digests of what a task's value depends on, which are the same in every process.

taking       a task's fingerprint, in named parts so that a change can be told to the user
values       of any value, and of the script's functions and classes within it
bytecode     of one function's instructions
arrays       of an array, a tensor or a data frame
digests      of texts and options
modules      of what a task reaches in the user's modules
process      of what it reads of the command line and the environment
format1      the first release's fingerprint, by which its records are judged, with `format1_hashing`
"""
