/* What the benchmark's programs share: a connected QP on the mock, and counts of side effects. */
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

static __thread long allocations;
static volatile long system_calls;

void *__libc_malloc(size_t), *__libc_realloc(void *, size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline void count_call(int signal) { system_calls++; }

/* Turns this thread's system calls into signals, but for its own sleep and for a lock that the
 * library's thread happens to hold. */
static inline void trap_system_calls(void)
{
#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
    struct sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(clock_nanosleep), ALLOW(futex),
                                   ALLOW(rt_sigreturn), BPF_STMT(BPF_RET, SECCOMP_RET_TRAP)};
    signal(SIGSYS, count_call);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter}))
        abort();
}

/* It has a CQ of its own. */
static inline struct ibv_qp *new_qp(void)
{
    static struct ibv_pd pd;
    pd.context = pd.context ?: ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_cq *cq = ibv_create_cq(pd.context, 256, NULL, NULL, 0);
    return ibv_create_qp(&pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = {256, 1, 1, 1}, .qp_type = IBV_QPT_RC});
}

/* Each QP's peer has an address of its own. */
static inline struct ibv_qp *connect_to(struct ibv_qp *qp, uint32_t peer_number)
{
    static uint8_t peer = 1;
    struct ibv_qp_attr attr = {.path_mtu = IBV_MTU_4096, .dest_qp_num = peer_number,
                               .ah_attr = {{{.raw = {[10] = 255, 255, 127, 0, 0, ++peer}}}, .is_global = 1, .port_num = 1}};
    for (attr.qp_state = IBV_QPS_RTR; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV);
    return qp;
}

static inline struct ibv_qp *connected_qp(void) { return connect_to(new_qp(), 0); }

static inline void post(struct ibv_qp *qp, uint32_t size)
{
    struct ibv_send_wr wr = {.wr_id = 7, .sg_list = &(struct ibv_sge){4096, size}, .num_sge = 1,
                             .send_flags = IBV_SEND_SIGNALED}, *bad;
    if (ibv_post_send(qp, &wr, &bad))
        abort();
}
