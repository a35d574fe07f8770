-- The tables of format 1. format-2.sql adds to them, and `user_version` says which format a record has.
-- Records of this format exist, so these statements never change: a new format gets a new script.
--
-- A run is one runtime's part of the record. A task's id is unique only within its run, so every other table
-- has both. Times are seconds since 1970, and NULL for what has not happened.

CREATE TABLE runs (
    id        INTEGER PRIMARY KEY,
    started   REAL NOT NULL,
    seen      REAL NOT NULL,      -- when it last wrote, which is all that is known of a killed run's end
    ended     REAL,               -- NULL while it is live, and for ever if it was killed
    host      TEXT NOT NULL,      -- where the application ran
    pid       INTEGER NOT NULL,
    argv      TEXT NOT NULL,      -- JSON list
    cwd       TEXT NOT NULL,
    callsheet TEXT NOT NULL,      -- the version that wrote it
    hosts     TEXT NOT NULL,      -- JSON: {name: cores}
    problem   TEXT                -- why some of the run is missing
);

-- What tasks that differ only in name, key and arguments share.
CREATE TABLE descriptions (
    run      INTEGER NOT NULL REFERENCES runs,
    id       INTEGER NOT NULL,
    function TEXT,                -- NULL for a command
    code     TEXT,                -- for tasks with a key: their `version`, or else a digest of the code
    options  TEXT NOT NULL,       -- JSON object of those that were given; `env` lists names only
    PRIMARY KEY (run, id)
) WITHOUT ROWID;

CREATE TABLE tasks (
    run         INTEGER NOT NULL REFERENCES runs,
    id          INTEGER NOT NULL, -- the handle's
    name        TEXT NOT NULL,
    key         TEXT,
    description INTEGER NOT NULL,
    arguments   TEXT NOT NULL,    -- for reading: a function's, abridged, or the command line
    state       TEXT NOT NULL,    -- the last one written: a killed run leaves NEW and RUNNING behind
    spawned     REAL NOT NULL,    -- these three are its history
    started     REAL,
    ended       REAL,
    attempt     INTEGER NOT NULL, -- the current or last one, from 1
    origin      INTEGER,          -- if a dependency failed: the task at which the trouble began
    reused_from INTEGER,          -- if it did not run: the run whose task with this key gave the value
    reason      TEXT,             -- if its key was looked up and it had to run: why
    PRIMARY KEY (run, id)
) WITHOUT ROWID;
CREATE INDEX tasks_by_key ON tasks (key, run) WHERE key IS NOT NULL;

CREATE TABLE dependencies (
    run          INTEGER NOT NULL,
    task         INTEGER NOT NULL,
    upstream     INTEGER NOT NULL,
    passes_value INTEGER NOT NULL, -- 1 for a handle among the arguments, 0 for one that is only in `after`
    PRIMARY KEY (run, task, upstream)
) WITHOUT ROWID;

CREATE TABLE attempts (
    run         INTEGER NOT NULL,
    task        INTEGER NOT NULL,
    number      INTEGER NOT NULL,
    started     REAL,
    ended       REAL,
    ranks       TEXT NOT NULL,    -- JSON list of {host, cores}, with cpus and gpus where it had ids
    cpu_seconds REAL,             -- these two are sums over the ranks
    peak_memory INTEGER,          -- in bytes
    PRIMARY KEY (run, task, number)
) WITHOUT ROWID;

-- One row for each rank that failed or was stopped. The columns from `kind` on are the fields of `Failure`.
CREATE TABLE failures (
    run         INTEGER NOT NULL,
    task        INTEGER NOT NULL,
    attempt     INTEGER NOT NULL, -- not in `attempts` if the task never had a place to run
    position    INTEGER NOT NULL, -- 0 is the root cause
    kind        TEXT NOT NULL,
    message     TEXT NOT NULL,
    rank        INTEGER,
    host        TEXT,
    type_name   TEXT,
    traceback   TEXT NOT NULL,
    exit_code   INTEGER,
    signal      TEXT,
    stderr_tail TEXT NOT NULL,
    suspect     INTEGER NOT NULL,
    PRIMARY KEY (run, task, attempt, position)
);

-- Pieces of output-RUN.log, which all of a run's tasks share. A task's pieces are in the order of their ids.
CREATE TABLE output (
    id       INTEGER PRIMARY KEY,
    run      INTEGER NOT NULL,
    task     INTEGER NOT NULL,
    attempt  INTEGER NOT NULL,
    rank     INTEGER NOT NULL,
    stream   TEXT NOT NULL,
    time     REAL NOT NULL,
    position INTEGER,             -- NULL for bytes that could not be kept
    size     INTEGER NOT NULL
);
CREATE INDEX output_by_task ON output (run, task);

-- The pickles in values-RUN.bin: one for each task with a key that ran and is DONE.
CREATE TABLE results (
    run       INTEGER NOT NULL,
    task      INTEGER NOT NULL,
    code      TEXT NOT NULL,      -- these four are its fingerprint
    arguments TEXT NOT NULL,
    options   TEXT NOT NULL,
    inputs    TEXT NOT NULL,
    position  INTEGER NOT NULL,
    size      INTEGER NOT NULL,
    crc32     INTEGER NOT NULL,
    PRIMARY KEY (run, task)
) WITHOUT ROWID;
