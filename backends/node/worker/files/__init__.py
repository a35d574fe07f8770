"""A task's files, on its host. All of this can block on a file system, so an agent never does it.

listing     which files a path, a folder or a pattern stands for
digests     their contents, each hashed once
looking     what is noted before and after a task runs
comparing   whether they are still as a record has them
streams     sending output to files
rank        those steps around one rank, for the runners of functions and programs
"""
