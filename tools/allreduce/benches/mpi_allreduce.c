/* Times MPI_Allreduce as rocecc-allreduce times its own: floats, summed out of place.
 * Arguments are pairs of SIZE ITERATIONS. Rank 0 prints each size's mean time in microseconds. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int arg = 1; arg + 1 < argc; arg += 2) {
        int count = atoi(argv[arg]) / sizeof(float), iterations = atoi(argv[arg + 1]);
        float *input = malloc(count * sizeof(float)), *output = malloc(count * sizeof(float));
        for (int i = 0; i < count; i++)
            input[i] = 1;
        MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < iterations; i++)
            MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        double own = (MPI_Wtime() - start) / iterations, all;
        MPI_Reduce(&own, &all, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
        if (output[count - 1] != ranks)
            MPI_Abort(MPI_COMM_WORLD, 1);
        if (rank == 0)
            printf("%f\n", all / ranks * 1e6);
        free(input);
        free(output);
    }
    return MPI_Finalize();
}
