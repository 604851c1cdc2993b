/* loop SIZE THREADS: each thread posts a signalled write to its own QP and polls for it, over and over.
 * Prints the first one's allocations and system calls, then the nanoseconds per write of each of its rounds. */
#include "common.h"

/* A round's reports fit in the daemon's ring, which is emptied between rounds. */
enum { ROUNDS = 400, ROUND_BYTES = 128 << 20, ROUND_WRITES = 768, WARM_UP = 40, POLLED = 16 };

static int size, threads;
static double rounds[ROUNDS];
static volatile long allocated, is_done;

static void play(struct ibv_qp *qp, int writes)
{
    struct ibv_sge sge = {4096, size};
    struct ibv_send_wr wr = {.wr_id = 7, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED}, *bad;
    struct ibv_wc wcs[POLLED];
    while (writes--) {
        if (ibv_post_send(qp, &wr, &bad))
            abort();
        while (!ibv_poll_cq(qp->send_cq, POLLED, wcs))
            continue;
        if (wcs[0].wr_id != 7)
            abort();
    }
}

static void *measure(void *qp)
{
    int writes = ROUND_BYTES / size < ROUND_WRITES ? ROUND_BYTES / size : ROUND_WRITES;
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        if (!round && threads == 1)
            allocations = 0, trap_system_calls();
        usleep(500);
        play(qp, writes / 8);
        double start = now();
        play(qp, writes);
        rounds[round < 0 ? 0 : round] = (now() - start) / writes;
    }
    allocated = allocations;
    for (is_done = 1;;)
        sleep(1);
}

static void *contend(void *qp)
{
    for (;;)
        play(qp, 1);
}

int main(int words, char **word)
{
    size = atoi(word[1]), threads = atoi(word[2]);
    for (int thread = 0; thread < threads; thread++)
        pthread_create(&(pthread_t){0}, NULL, thread ? contend : measure, connected_qp());
    while (!is_done)
        usleep(50000);
    printf("%ld\n", allocated + system_calls);
    for (int round = 0; round < ROUNDS; round++)
        printf("%f\n", rounds[round]);
}
