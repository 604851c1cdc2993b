/* user CASE [VERBS MLX5]: one use of the mock. It prints how many posts the provider had of its last QP.
 * Built with -DLINKED it is linked to the two libraries. Otherwise it opens them by these names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __func__, __LINE__, #condition), _exit(1)))

#ifdef LINKED
#define VERBS(name) name
#define MLX5(name, version) name
#else
static void *verbs, *mlx5;
#define VERBS(name) ((typeof(&name))dlsym(verbs, #name))
#define MLX5(name, version) ((typeof(&name))dlvsym(mlx5, #name, version))
#endif

enum { MIB = 1 << 20, RAISES_SIGALRM = 0xdead, CANCELLATION_POINT = 0xcace };

static struct ibv_device *device;
static struct ibv_pd pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;

static void make_cq(struct ibv_context *context)
{
    CHECK(pd.context = context);
    CHECK((cq = VERBS(ibv_create_cq)(context, 64, &pd, NULL, 0)) && cq->cq_context == &pd && !cq->channel);
}

static void connect_qp(struct ibv_qp *made, uint8_t peer, int is_looped)
{
    CHECK(qp = made);
    struct ibv_qp_attr attr = {IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .dest_qp_num = is_looped ? qp->qp_num : 7,
                               .ah_attr = {{{.raw = {[10] = 255, 255, 127, 0, 0, peer}}}, .is_global = 1, .port_num = 1}};
    CHECK(!VERBS(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | IBV_QP_AV));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!VERBS(ibv_modify_qp)(qp, &attr, IBV_QP_STATE));
}

static struct ibv_qp *plain_qp(void)
{
    return VERBS(ibv_create_qp)(&pd, &(struct ibv_qp_init_attr){.send_cq = cq, .cap = {64, 1, 1, 1}, .qp_type = IBV_QPT_RC});
}

static void vendors_qp(struct mlx5dv_qp_init_attr vendors)
{
    struct ibv_qp_init_attr_ex init = {.send_cq = cq, .cap = {64, 1, 1, 1}, .qp_type = IBV_QPT_RC, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = &pd};
    connect_qp(MLX5(mlx5dv_create_qp, "MLX5_1.3")(pd.context, &init, &vendors), 2, 0);
}

static void post(uint64_t address, uint32_t length)
{
    struct ibv_send_wr wr = {.wr_id = 7, .sg_list = &(struct ibv_sge){0, length}, .num_sge = 1,
                             .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {address}}, *bad;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static void await(void)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        continue;
    CHECK(wc.wr_id == 7 && !wc.status && wc.opcode == IBV_WC_RDMA_WRITE && wc.qp_num == qp->qp_num);
}

static void write_a_mib(void) { post(0, MIB), await(); }

static struct ibv_qp_attr attributes(void)
{
    struct ibv_qp_attr attr;
    CHECK(!VERBS(ibv_query_qp)(qp, &attr, IBV_QP_SQ_PSN, &(struct ibv_qp_init_attr){0}));
    return attr;
}

static unsigned posts(void) { return attributes().sq_psn; }

/* The daemon's view goes to standard error. */
static void show_status(void)
{
    usleep(300000);
    CHECK(!system("LD_LIBRARY_PATH= \"$ROCECC\" status --json >&2"));
}

static void plain(void) { connect_qp(plain_qp(), 2, 0), write_a_mib(); }
static void looped(void) { connect_qp(plain_qp(), 1, 1), write_a_mib(); }
static void vendors_device(void) { make_cq(MLX5(mlx5dv_open_device, "MLX5_1.7")(device, NULL)), plain(); }

static void out_of_order(void)
{
    enum { OOO_DP = 1 << 7 };
    vendors_qp((struct mlx5dv_qp_init_attr){MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, OOO_DP}), write_a_mib();
}

static void vendors_operations(void)
{
    vendors_qp((struct mlx5dv_qp_init_attr){MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST});
    write_a_mib();
}

static void crowd(void)
{
    for (int i = 0; i < 40; i++)
        plain();
}

static void devx(const char *command)
{
    char answer;
    qp = plain_qp();
    CHECK((void *)MLX5(mlx5dv_devx_obj_create, "MLX5_1.7")(pd.context, command, 2, &answer, 1) == &answer);
}

static void devx_qp(void) { devx("\x05\x00"); }
static void devx_key(void) { devx("\x02\x00"); }
static void raw_queues(void) { CHECK(!MLX5(mlx5dv_init_obj, "MLX5_1.2")(&(struct mlx5dv_obj){{qp = plain_qp()}}, MLX5DV_OBJ_QP)); }

/* One QP is polled promptly, and a second only three round trips late. */
static void late_polls(void)
{
    for (int is_late = 0; is_late <= 1; is_late++) {
        connect_qp(plain_qp(), 2 + is_late, 0);
        for (int i = 0; i < 3; i++)
            post(0, 64), usleep(is_late * 3 * atoll(getenv("MOCK_RTT_NS")) / 1000), await();
    }
    show_status();
}

static void *post_with_a_cancel_pending(void *unused)
{
    pthread_cancel(pthread_self());
    post(CANCELLATION_POINT, MIB), await();
    pthread_testcancel();
    return unused;
}

static void pending_cancel(void)
{
    pthread_t thread;
    void *result;
    connect_qp(plain_qp(), 2, 0);
    CHECK(!pthread_create(&thread, NULL, post_with_a_cancel_pending, NULL));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    write_a_mib();
}

static volatile int is_ending;
static pthread_t poller;

static void *poll_until_the_end(void *unused)
{
    while (!is_ending)
        ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
    return unused;
}

static void clean_up(void)
{
    is_ending = 1;
    CHECK(!pthread_join(poller, NULL));
    printf("%u\n", posts());
    CHECK(!VERBS(ibv_destroy_qp)(qp) && !VERBS(ibv_destroy_cq)(cq) && !VERBS(ibv_close_device)(pd.context));
}

static void exit_now(int signal) { exit(0); }

static void exit_in_a_handler(void)
{
    sigset_t all, before;
    plain();
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    CHECK(!pthread_create(&poller, NULL, poll_until_the_end, NULL));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    atexit(clean_up), signal(SIGALRM, exit_now);
    post(RAISES_SIGALRM, 8);
    abort();
}

/* The new files take every number that the library had, and each has something to read. */
static void close_all(void)
{
    enum { FILES = 32 };
    int files[FILES];
    plain();
    post(0, 64 * MIB);
    closefrom(3);
    for (int i = 0; i < FILES; i++)
        CHECK((files[i] = open("/proc/self/exe", O_RDONLY)) >= 0);
    await();
    clock_t before = clock();
    usleep(1000000);
    CHECK(clock() - before < CLOCKS_PER_SEC / 10);
    write_a_mib();
    printf("%u\n", posts());
    CHECK(!VERBS(ibv_destroy_qp)(qp) && !VERBS(ibv_destroy_cq)(cq) && !VERBS(ibv_close_device)(pd.context));
    for (int i = 0; i < FILES; i++)
        CHECK(lseek(files[i], 0, SEEK_CUR) == 0);
    exit(0);
}

#define CASE(name) (strcmp(word[1], #name) ? (void)0 : name())

int main(int words, char **word)
{
#ifndef LINKED
    CHECK((verbs = dlopen(word[2], RTLD_NOW)) && (mlx5 = dlopen(word[3], RTLD_NOW)));
    CHECK(!dlclose(verbs) && dlopen(word[2], RTLD_NOW) == verbs && !dlopen("libibverbs.so.99", RTLD_NOW) && dlerror());
#endif
    device = VERBS(ibv_get_device_list)(NULL)[0];
    make_cq(VERBS(ibv_open_device)(device));
    CASE(plain), CASE(looped), CASE(vendors_device), CASE(out_of_order), CASE(vendors_operations), CASE(crowd);
    CASE(devx_qp), CASE(devx_key), CASE(raw_queues), CASE(late_polls);
    CASE(pending_cancel), CASE(exit_in_a_handler), CASE(close_all);
    printf("%u\n", posts());
}
