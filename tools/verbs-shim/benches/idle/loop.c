/* loop SIZE: posts a signalled write and polls for it, over and over.
 * Prints the allocations and system calls of all rounds, then the nanoseconds per write of each. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A round's reports fit in the daemon's ring, which is emptied between rounds. */
enum { ROUNDS = 400, ROUND_BYTES = 128 << 20, ROUND_WRITES = 768, WARM_UP = 40, POLLED = 16 };

static struct ibv_cq *cq;
static struct ibv_qp *qp;
static int size;
static double rounds[ROUNDS];
static __thread long allocations;
static volatile long allocated, system_calls, is_done;

void *__libc_malloc(size_t), *__libc_realloc(void *, size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void play(int writes)
{
    struct ibv_sge sge = {4096, size};
    struct ibv_send_wr wr = {.wr_id = 7, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED}, *bad;
    struct ibv_wc wcs[POLLED];
    while (writes--) {
        if (ibv_post_send(qp, &wr, &bad))
            abort();
        while (!ibv_poll_cq(cq, POLLED, wcs))
            continue;
        if (wcs[0].wr_id != 7)
            abort();
    }
}

static void count_call(int signal) { system_calls++; }

/* Turns this thread's system calls into signals, but for its own sleep and for a lock that the
 * library's thread happens to hold. */
static void trap_system_calls(void)
{
#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
    struct sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(clock_nanosleep), ALLOW(futex),
                                   ALLOW(rt_sigreturn), BPF_STMT(BPF_RET, SECCOMP_RET_TRAP)};
    signal(SIGSYS, count_call);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter}))
        abort();
}

static void *measure(void *unused)
{
    int writes = ROUND_BYTES / size < ROUND_WRITES ? ROUND_BYTES / size : ROUND_WRITES;
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        if (!round)
            allocations = 0, trap_system_calls();
        usleep(500);
        play(writes / 8);
        double start = now();
        play(writes);
        rounds[round < 0 ? 0 : round] = (now() - start) / writes;
    }
    allocated = allocations;
    for (is_done = 1;;)
        sleep(1);
}

int main(int words, char **word)
{
    size = atoi(word[1]);
    struct ibv_pd pd = {ibv_open_device(NULL)};
    cq = ibv_create_cq(pd.context, 256, NULL, NULL, 0);
    qp = ibv_create_qp(&pd, &(struct ibv_qp_init_attr){.send_cq = cq, .cap = {256, 1, 1, 1}, .qp_type = IBV_QPT_RC});
    for (int state = IBV_QPS_RTR; state <= IBV_QPS_RTS; state++)
        ibv_modify_qp(qp, &(struct ibv_qp_attr){state, .path_mtu = IBV_MTU_4096, .ah_attr.is_global = 1}, IBV_QP_STATE);
    pthread_create(&(pthread_t){0}, NULL, measure, NULL);
    while (!is_done)
        usleep(50000);
    printf("%ld %ld\n", allocated, system_calls);
    for (int round = 0; round < ROUNDS; round++)
        printf("%f\n", rounds[round]);
}
