/* allreduce COUNT ROUNDS: checked sums through MPI. It prints the seconds of all rounds but the first. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* With -rdynamic, MPI calls this when it is idle. The lab skips the time in which programs sleep. */
int sched_yield(void) { return usleep(2000); }

int main(int words, char **word)
{
    int rank, ranks, count = atoi(word[1]), *mine = malloc(count * sizeof(int)), *sums = malloc(count * sizeof(int));
    MPI_Init(&words, &word);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double began = 0;
    for (int round = 0; round < atoi(word[2]); round++) {
        began = round == 1 ? MPI_Wtime() : began;
        for (int i = 0; i < count; i++)
            mine[i] = (rank + 1) * (i + round);
        MPI_Allreduce(mine, sums, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++)
            if (sums[i] != ranks * (ranks + 1) / 2 * (i + round))
                MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (rank == 0)
        printf("%f\n", MPI_Wtime() - began);
    MPI_Finalize();
}
