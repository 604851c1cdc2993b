/* lanes [COMMAND]: what verbs promises of large requests, from rxe0 to rxe4. It prints the statuses
 * of those that fail. Each connection first sends until COMMAND, which looks for its lanes, succeeds. */
#include "pair.h"
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>

enum { LARGE = 200 * KIB + 3, TAIL = 896, DEPTH = 64, PAUSE_US = 300, PATIENCE = 200000, BAD_KEY = 0x7fffff00 };
enum { WRITE = IBV_WR_RDMA_WRITE, READ = IBV_WR_RDMA_READ, WITH_IMM = IBV_WR_RDMA_WRITE_WITH_IMM };
enum { SIGNALLED = IBV_SEND_SIGNALED };

static struct host sender, receiver;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq, *far_cq;
static struct ibv_qp *near, *far;
static const char *lanes_are_up;
/* What the sender's memory holds unless a READ has changed it. No byte is zero. */
static unsigned char pattern[MEMORY];
static uint32_t key;

static void post(int opcode, uint64_t id, size_t local, size_t remote, uint32_t length, int flags)
{
    struct ibv_sge sge = span(&sender, local, length);
    struct ibv_send_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = length > 0, .opcode = opcode, .send_flags = flags,
                             .imm_data = ~id, .wr.rdma = {(uintptr_t)receiver.memory + remote, key}}, *bad;
    CHECK(!ibv_post_send(near, &wr, &bad));
}

static void post_receive(uint64_t id)
{
    struct ibv_sge sge = span(&receiver, MEMORY - 8, 8);
    CHECK(!ibv_post_recv(far, &(struct ibv_recv_wr){.wr_id = id, .sg_list = &sge, .num_sge = 1}, &(struct ibv_recv_wr *){0}));
}

static struct ibv_wc await(struct ibv_cq *from)
{
    struct ibv_wc wc;
    for (int polls = 0; ibv_poll_cq(from, 1, &wc) != 1; polls++) {
        CHECK(polls < PATIENCE);
        if (!from->channel) {
            usleep(PAUSE_US);
        } else if (polls % 2 == 0) {
            CHECK(!ibv_req_notify_cq(from, 0));
        } else {
            CHECK(poll(&(struct pollfd){channel->fd, POLLIN}, 1, 60000) == 1);
            CHECK(!ibv_get_cq_event(channel, &from, &(void *){0}));
            ibv_ack_cq_events(from, 1);
        }
    }
    return wc;
}

static struct ibv_wc expect(uint64_t id, enum ibv_wc_opcode opcode)
{
    struct ibv_wc wc = await(cq);
    CHECK(!wc.status && wc.wr_id == id && wc.opcode == opcode && wc.qp_num == near->qp_num);
    return wc;
}

static bool has_landed(size_t start, size_t length) { return !memcmp(receiver.memory + start, pattern + start, length); }
static bool is_zero(const unsigned char *memory) { return !memory[0] && !memcmp(memory, memory + 1, MEMORY - 1); }

static void await_byte(size_t offset)
{
    for (int polls = 0; !((volatile unsigned char *)receiver.memory)[offset]; polls++, usleep(PAUSE_US))
        CHECK(polls < PATIENCE);
}

/* Nothing is under way, and no completion is left. */
static void clear(void)
{
    CHECK(!ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) && !ibv_poll_cq(far_cq, 1, &(struct ibv_wc){0}));
    memcpy(sender.memory, pattern, MEMORY), memset(receiver.memory, 0, MEMORY);
}

static void join(void) { connect_to(near, &receiver, far->qp_num), connect_to(far, &sender, near->qp_num), clear(); }

static void open_pair(bool receiver_sleeps)
{
    sender = open_host("rxe0"), receiver = open_host("rxe4"), key = receiver.mr->rkey;
    channel = receiver_sleeps ? ibv_create_comp_channel(receiver.context) : NULL;
    CHECK((cq = ibv_create_cq(sender.context, DEPTH, NULL, NULL, 0)));
    CHECK((far_cq = ibv_create_cq(receiver.context, DEPTH, NULL, channel, 0)));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
    CHECK((near = ibv_create_qp(sender.pd, &init)));
    init.send_cq = init.recv_cq = far_cq;
    CHECK((far = ibv_create_qp(receiver.pd, &init)));
    join();
}

/* A lane or a mailbox that outlived its QP would keep the CQ or the protection domain busy. */
static void close_pair(void)
{
    CHECK(!(near && ibv_destroy_qp(near)) && !(far && ibv_destroy_qp(far)));
    CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_cq(far_cq) && !(channel && ibv_destroy_comp_channel(channel)));
    close_host(&sender), close_host(&receiver);
}

static void bring_up_lanes(void)
{
    for (int round = 0; lanes_are_up && (round < 2 || system(lanes_are_up)); round++) {
        CHECK(round < 40);
        post(WRITE, 1, 0, 0, 128 * KIB, SIGNALLED), expect(1, IBV_WC_RDMA_WRITE);
    }
    clear();
}

/* The sender does not poll meanwhile. */
static void a_last_byte_follows_all_before_it(void)
{
    for (int i = 0; i < 5; i++)
        post(WRITE, i, i * LARGE, i * LARGE, LARGE, i == 4 ? SIGNALLED : 0);
    for (int i = 1; i <= 5; i++) {
        await_byte(i * LARGE - 1);
        CHECK(has_landed(0, i * LARGE));
    }
    expect(4, IBV_WC_RDMA_WRITE), clear();
}

static void flags_follow_their_data(void)
{
    post_receive(7);
    post(WRITE, 1, 0, 0, 2 * LARGE, 0), post(WRITE, 2, 0, 5 * LARGE, 1, 0);
    post(WRITE, 3, 2 * LARGE, 2 * LARGE, 2 * LARGE, 0), post(IBV_WR_SEND, 4, 0, 0, 8, SIGNALLED);
    await_byte(5 * LARGE);
    CHECK(has_landed(0, 2 * LARGE));
    struct ibv_wc wc = await(far_cq);
    CHECK(has_landed(0, 4 * LARGE) && !wc.status && wc.wr_id == 7 && wc.byte_len == 8);
    expect(4, IBV_WC_SEND), clear();
}

static void overlapping_writes_land_in_order(void)
{
    static unsigned char model[MEMORY];
    for (int i = 0; i < 8; i++) {
        size_t from = i * 1001, to = i % 2 ? 0 : LARGE - i * 20000, length = i == 5 ? 100 : LARGE - i * 15000;
        memcpy(model + to, pattern + from, length);
        post(WRITE, i, from, to, length, SIGNALLED);
    }
    for (int i = 0; i < 8; i++)
        expect(i, IBV_WC_RDMA_WRITE);
    CHECK(!memcmp(receiver.memory, model, MEMORY));
    clear();
}

static void reads_see_the_write_before_them(void)
{
    post(WRITE, 0, 0, 0, LARGE, 0);
    for (int i = 1; i <= 3; i++)
        post(READ, i, i * LARGE, i, LARGE - i, SIGNALLED);
    for (int i = 1; i <= 3; i++) {
        CHECK(expect(i, IBV_WC_RDMA_READ).byte_len == (uint32_t)(LARGE - i));
        CHECK(!memcmp(sender.memory + i * LARGE, pattern + i, LARGE - i));
    }
    clear();
}

/* Under loss, a lane's probes among these are answered twice. */
static void reads_on_a_new_connection_succeed(void)
{
    open_pair(false), bring_up_lanes();
    for (int i = 0; i < 3; i++)
        post(READ, i, 0, 0, LARGE, SIGNALLED), expect(i, IBV_WC_RDMA_READ);
    close_pair();
}

static void immediates_are_exact(const uint32_t *sizes, int count)
{
    size_t offset = 0;
    for (int i = 0; i < count; offset += sizes[i++])
        post_receive(i), post(WITH_IMM, i, offset, offset, sizes[i], i % 3 == 0 || i == count - 1 ? SIGNALLED : 0);
    offset = 0;
    for (int i = 0; i < count; i++) {
        struct ibv_wc wc = await(far_cq);
        CHECK(!wc.status && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.qp_num == far->qp_num);
        CHECK(wc.wr_id == (uint64_t)i && wc.imm_data == ~(uint32_t)i && wc.byte_len == sizes[i]);
        CHECK(has_landed(0, offset += sizes[i]));
    }
    for (int i = 0; i < count; i++)
        if (i % 3 == 0 || i == count - 1)
            expect(i, IBV_WC_RDMA_WRITE);
    clear();
}

static void immediates(bool receiver_sleeps)
{
    static const uint32_t sizes[] = {TAIL, LARGE, 64 * KIB, TAIL, TAIL, 64 * KIB + TAIL, 0, 1, TAIL - 1, 128 * KIB + 1,
                                     TAIL + 1, 64 * KIB - 1, 2 * TAIL, 5000, LARGE, LARGE, TAIL};
    open_pair(receiver_sleeps);
    immediates_are_exact(sizes, 1);
    /* The lanes come up during the first round. */
    for (int round = 0; round < 3; round++)
        immediates_are_exact(sizes, sizeof sizes / sizeof *sizes), bring_up_lanes();
    close_pair();
}

static void print_statuses(const char *what, int count)
{
    printf("%s:", what);
    while (count--) {
        struct ibv_wc wc = await(cq);
        CHECK(wc.qp_num == near->qp_num);
        printf(" %lu is %d,", wc.wr_id, wc.status);
    }
    puts("");
}

static void a_bad_key_fails_its_own_request(int opcode)
{
    open_pair(false), bring_up_lanes();
    post(opcode, 1, 0, 0, LARGE, SIGNALLED);
    /* The refusal of a READ could overtake the data of the one before. */
    if (opcode == READ)
        expect(1, IBV_WC_RDMA_READ);
    key = BAD_KEY, post(opcode, 2, LARGE, LARGE, LARGE, 0), key = receiver.mr->rkey;
    post(opcode, 3, 2 * LARGE, 2 * LARGE, LARGE, 0), post(WRITE, 4, 0, MEMORY - 1, 1, SIGNALLED);
    print_statuses("a bad key", opcode == READ ? 3 : 4);
    CHECK(!fcntl(receiver.context->async_fd, F_SETFL, O_NONBLOCK));
    for (struct ibv_async_event event; !ibv_get_async_event(receiver.context, &event); ibv_ack_async_event(&event))
        printf("event %d of %s\n", event.event_type, event.element.qp == far ? "its QP" : "another");
    CHECK(!memcmp(sender.memory, receiver.memory, LARGE) && !receiver.memory[3 * LARGE - 1] && !receiver.memory[MEMORY - 1]);
    close_pair();
}

enum ending { FAIL, RESET, DESTROY };

static void end_under_load(struct ibv_qp **qp, enum ending how, int opcode)
{
    open_pair(false), bring_up_lanes();
    unsigned char *target = opcode == READ ? sender.memory : receiver.memory;
    post(opcode, 0, 0, 0, 64 * KIB, SIGNALLED), post(opcode, 1, 64 * KIB, 64 * KIB, 4 * LARGE, SIGNALLED);
    post(opcode, 2, 0, 0, LARGE, SIGNALLED);
    CHECK(!await(cq).status);
    if (how == DESTROY) {
        CHECK(!ibv_destroy_qp(*qp));
        *qp = NULL;
    } else {
        set_state(*qp, how == FAIL ? IBV_QPS_ERR : IBV_QPS_RESET);
    }
    /* Packets that have left the other end still land. */
    if ((qp == &near) != (opcode == READ))
        usleep(1500000);
    memset(target, 0, MEMORY), usleep(1500000);
    CHECK(is_zero(target));
    if (qp == &far || how == FAIL)
        print_statuses(qp == &far ? "the peer has gone" : "in error", 2);
    if (how == RESET) {
        set_state(near, IBV_QPS_RESET), set_state(far, IBV_QPS_RESET);
        /* Soft-RoCE leaves the completions of a QP that is reset. */
        while (ibv_poll_cq(cq, 1, &(struct ibv_wc){0})) {}
        join(), bring_up_lanes();
        immediates_are_exact((uint32_t[]){LARGE, TAIL, LARGE}, 3);
    }
    close_pair();
}

#define RUN(call) (fprintf(stderr, "%s\n", #call), call)

int main(int words, char **word)
{
    lanes_are_up = words > 1 ? word[1] : NULL, qp_timeout = 18;
    for (size_t i = 0; i < MEMORY; i++)
        pattern[i] = 1 + random() % 255;
    open_pair(false), bring_up_lanes();
    for (int round = 0; round < 2; round++) {
        RUN(a_last_byte_follows_all_before_it());
        RUN(flags_follow_their_data());
        RUN(overlapping_writes_land_in_order());
        RUN(reads_see_the_write_before_them());
    }
    close_pair();
    for (int round = 0; round < 2; round++)
        RUN(reads_on_a_new_connection_succeed());
    RUN(immediates(false)), RUN(immediates(true));
    RUN(a_bad_key_fails_its_own_request(WRITE)), RUN(a_bad_key_fails_its_own_request(READ));
    for (enum ending how = FAIL; how <= DESTROY; how++) {
        RUN(end_under_load(&near, how, WRITE));
        RUN(end_under_load(&far, how, WRITE));
        RUN(end_under_load(&near, how, READ));
    }
}
