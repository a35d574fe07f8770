/* Prints "RANK of SIZE, sum SUM". With arguments, rank 1 does something else as well. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *how = argc > 1 ? argv[1] : "";
    int rank, size, sum;
    MPI_Comm copy;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    if (rank == 1) {
        if (argc > 3) fprintf(stderr, "%s\n", argv[3]);
        if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
        if (!strcmp(how, "abort-copy")) MPI_Abort(copy, atoi(argv[2]));
        if (!strcmp(how, "leave")) return 0;
        if (!strcmp(how, "nest")) system(argv[0]);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of %d, sum %d\n", rank, size, sum);
    if (!strcmp(how, "abort-last")) {
        fflush(stdout);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1) MPI_Abort(MPI_COMM_WORLD, 0);
        pause();
    }
    return MPI_Finalize();
}
