"""Run records: a folder that keeps every task's story, output and value.

folder, schema.sql   the format
observer, cache      on the loop: turn what tasks do into messages, and reuse earlier values
recorder, store      off the loop: the actor that batches them, and the files that it writes
keys, fingerprint    what a task's value depends on
judging, resuming    whether it need run again, and the words for why
stored               keeping its value
reader               everything that the command line shows; it never unpickles
"""
