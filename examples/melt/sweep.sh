#!/bin/sh
# One LAMMPS run for each row of runs.csv, each in a folder of its own. It needs `lmp`, as in Debian's lammps.
# Run it, edit a file in potentials/ or delete a run's energy, and run it again: only those runs are repeated.
cd "$(dirname "$0")" || exit
exec callsheet batch --table runs.csv --record record \
    --workdir 'runs/{name}' --stdout log --output energy -- \
    lmp -log none -in ../../in.melt -var temperature '{temperature}' -var potential '../../potentials/{potential}'
