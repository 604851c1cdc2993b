/* NCCL's proxy thread: every 3 us it polls 16 CQs in turn, and it keeps eight 512 KiB writes posted to each of 8 QPs.
 * Prints for each stretch of time the percentage of it spent in verbs, and the Gb/s completed. Last come the system
 * calls of polls that find nothing while work is held. */
#include "common.h"

enum { CQS = 16, BUSY = 8, DEPTH = 8, SIZE = 512 << 10, PERIOD_NS = 3000, STRETCH_NS = 2000000, STRETCHES = 400, WARM_UP = 50 };

static struct ibv_qp *qps[CQS];
static volatile int is_done;

/* Returns how many writes have completed. */
static int poll_all(void)
{
    struct ibv_wc wcs[4];
    int completed = 0;
    for (int i = 0; i < CQS; i++)
        for (int count = ibv_poll_cq(qps[i]->send_cq, 4, wcs); count--; completed++)
            post(qps[i], SIZE);
    return completed;
}

static void *poll_in_vain(void *unused)
{
    trap_system_calls();
    for (int polls = 0; polls < 1000; polls++)
        ibv_poll_cq(qps[CQS - 1]->send_cq, 1, &(struct ibv_wc){0});
    for (is_done = 1;;)
        sleep(1);
}

int main(void)
{
    for (int i = 0; i < CQS; i++)
        qps[i] = connected_qp();
    for (int i = 0; i < BUSY * DEPTH; i++)
        post(qps[i % BUSY], SIZE);
    for (int stretch = -WARM_UP; stretch < STRETCHES; stretch++) {
        double start = now(), began = start, in_verbs = 0, completed = 0;
        while (began < start + STRETCH_NS) {
            completed += poll_all();
            double next = began + PERIOD_NS, ended = now();
            in_verbs += ended - began;
            for (began = ended; began < next;)
                began = now();
        }
        if (stretch >= 0)
            printf("%f %f\n", 100 * in_verbs / (began - start), completed * SIZE * 8 / (began - start));
    }
    /* Once the windows are full, nothing is released and nothing is reported until a completion is polled. */
    pthread_create(&(pthread_t){0}, NULL, poll_in_vain, NULL);
    while (!is_done)
        usleep(1000);
    printf("%ld\n", system_calls);
}
