/* differential FIRST LAST [large [plain]]: posts each seed's random requests, and prints all that verbs
 * promises of the outcome. The output must be the same with the library as without. Large requests
 * are long enough for lanes, and follow enough traffic to bring those up. With `plain`, there are only
 * WRITEs and SENDs, and no key is bad. */
#include "pair.h"
#include <poll.h>
#include <stdbool.h>

enum { QPS = 2, ROUNDS = 4, MAX_LIST = 40, MAX_SGES = 3, MAX_INLINE = 64, SHORT = 40 * KIB, LONG = 168 * KIB };
/* Each QP has its own part of memory, since nothing orders two QPs. A part's first half is read by
 * the sender and written at the receiver. */
enum { PART = MEMORY / QPS, HALF = PART / 2, RECEIVES = 2 * MAX_LIST };
static const uint64_t END_OF_ROUND = ~0ull;

static struct host sender, receiver;
static uint64_t state;
static uint32_t max_length = SHORT;
static bool is_plain;

static uint32_t below(uint32_t limit)
{
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return (state >> 33) % limit;
}

static struct {
    bool new_post, new_poll, signal_all, srq, arms_first;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *cq_ex;
    struct ibv_cq *cq, *far_cq;
    struct ibv_qp *near[QPS], *far[QPS];
    struct ibv_srq *srqs[QPS];
    struct ibv_qp_cap cap;
    bool broken[QPS];
    /* Completions in the order of each QP. */
    char log[QPS][16 * KIB];
} run;

static struct ibv_send_wr wrs[MAX_LIST];
static struct ibv_sge sges[MAX_LIST][MAX_SGES + 8];
static unsigned char inline_data[MAX_LIST][MAX_SGES * MAX_INLINE];

static void post_receive(int q)
{
    struct ibv_sge sge = span(&receiver, q * PART + HALF + below(HALF - max_length), max_length);
    struct ibv_recv_wr wr = {.wr_id = below(1000), .sg_list = &sge, .num_sge = 1}, *bad;
    CHECK(!(run.srq ? ibv_post_srq_recv(run.srqs[q], &wr, &bad) : ibv_post_recv(run.far[q], &wr, &bad)));
}

static void set_up(void)
{
    static const uint32_t depths[] = {1, 2, 5, 16, 30, 200};
    memset(&run, 0, sizeof run);
    run.new_post = below(2), run.new_poll = below(2), run.signal_all = !below(4), run.srq = !below(3);
    run.channel = below(2) ? ibv_create_comp_channel(sender.context) : NULL;
    run.arms_first = run.channel && state >> 40 & 1;
    struct ibv_cq_init_attr_ex cq = {.cqe = QPS * MAX_LIST, .channel = run.channel, .wc_flags = IBV_WC_STANDARD_FLAGS};
    if (run.new_poll)
        run.cq = ibv_cq_ex_to_cq(run.cq_ex = ibv_create_cq_ex(sender.context, &cq));
    else
        run.cq = ibv_create_cq(sender.context, cq.cqe, NULL, run.channel, 0);
    CHECK(run.cq && (run.far_cq = ibv_create_cq(receiver.context, 1024, NULL, NULL, 0)));
    uint32_t depth = depths[below(6)];
    for (int q = 0; q < QPS; q++) {
        struct ibv_qp_init_attr_ex near = {
            .send_cq = run.cq, .recv_cq = run.cq, .cap = {depth, 1, MAX_SGES, 1, MAX_INLINE},
            .qp_type = IBV_QPT_RC, .sq_sig_all = run.signal_all, .pd = sender.pd,
            .comp_mask = IBV_QP_INIT_ATTR_PD | (run.new_post ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
            .send_ops_flags = IBV_QP_EX_WITH_LOCAL_INV - 1,
        };
        if (run.srq)
            CHECK(run.srqs[q] = ibv_create_srq(receiver.pd, &(struct ibv_srq_init_attr){.attr = {RECEIVES, 1}}));
        struct ibv_qp_init_attr far = {.send_cq = run.far_cq, .recv_cq = run.far_cq, .srq = run.srqs[q],
                                       .cap = {1, RECEIVES, 1, 1}, .qp_type = IBV_QPT_RC};
        CHECK((run.near[q] = ibv_create_qp_ex(sender.context, &near)) && (run.far[q] = ibv_create_qp(receiver.pd, &far)));
        connect_to(run.near[q], &receiver, run.far[q]->qp_num);
        connect_to(run.far[q], &sender, run.near[q]->qp_num);
        for (int i = 0; i < RECEIVES; i++)
            post_receive(q);
        run.cap = near.cap;
    }
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(!ibv_query_qp(run.near[0], &attr, IBV_QP_CAP | IBV_QP_AV, &init));
    printf("depth %u %u %u, sges %u, inline %u, class %u\n", run.cap.max_send_wr, attr.cap.max_send_wr,
           init.cap.max_send_wr, run.cap.max_send_sge, run.cap.max_inline_data, attr.ah_attr.grh.traffic_class);
}

static void tear_down(void)
{
    for (int q = 0; q < QPS; q++)
        CHECK(!ibv_destroy_qp(run.near[q]) && !ibv_destroy_qp(run.far[q]) && !(run.srq && ibv_destroy_srq(run.srqs[q])));
    CHECK(!ibv_destroy_cq(run.cq) && !ibv_destroy_cq(run.far_cq));
    CHECK(!run.channel || !ibv_destroy_comp_channel(run.channel));
}

static void invent(int q, int i, bool *has_read)
{
    static const enum ibv_wr_opcode opcodes[] = {
        IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP};
    struct ibv_send_wr *wr = &wrs[i];
    *wr = (struct ibv_send_wr){.wr_id = below(4) * 0x5555555555555554ull, .next = wr + 1, .sg_list = sges[i],
                               .opcode = opcodes[below(is_plain ? 5 : 9)], .imm_data = below(1 << 30)};
    bool is_atomic = wr->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP, fetches = wr->opcode >= IBV_WR_RDMA_READ;
    bool is_inline = !fetches && !below(4);
    wr->send_flags = (below(2) ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0);
    /* Without a fence, a later request may change what a READ has yet to fetch. */
    if (*has_read && wr->opcode != IBV_WR_RDMA_READ)
        wr->send_flags |= IBV_SEND_FENCE;
    *has_read = wr->opcode == IBV_WR_RDMA_READ;
    /* rxe's own ibv_wr_set_sge_list miscounts entries of unequal length. */
    uint32_t most = is_inline ? MAX_INLINE / MAX_SGES : below(max_length == LONG ? 4 : 2) ? max_length / MAX_SGES : 2 * KIB, each = 1 + below(most);
    wr->num_sge = is_atomic || (is_inline && run.new_post) ? 1 : !below(12) ? 0 : 1 + below(MAX_SGES);
    for (int s = 0; s < wr->num_sge; s++) {
        uint32_t length = is_atomic ? 8 : run.new_post ? each : 1 + below(most);
        sges[i][s] = span(&sender, q * PART + fetches * HALF + below(HALF - max_length), length);
        if (is_inline) {
            memcpy(inline_data[i] + s * MAX_INLINE, (void *)(uintptr_t)sges[i][s].addr, length);
            sges[i][s].addr = (uintptr_t)inline_data[i] + s * MAX_INLINE;
        }
    }
    uint64_t remote = (uintptr_t)receiver.memory + q * PART + below(2 * max_length);
    if (is_atomic)
        wr->wr.atomic = (typeof(wr->wr.atomic)){remote & ~7ull, below(256), below(256), receiver.mr->rkey};
    else
        wr->wr.rdma = (typeof(wr->wr.rdma)){remote, receiver.mr->rkey};
}

static int post_by_calls(struct ibv_qp *plain, bool aborts)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(plain);
    ibv_wr_start(qp);
    for (struct ibv_send_wr *wr = wrs; wr; wr = wr->next) {
        qp->wr_id = wr->wr_id, qp->wr_flags = wr->send_flags;
        uint32_t key = wr->wr.rdma.rkey;
        uint64_t remote = wr->wr.rdma.remote_addr;
        switch (wr->opcode) {
        case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, key, remote); break;
        case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, key, remote, wr->imm_data); break;
        case IBV_WR_SEND: ibv_wr_send(qp); break;
        case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, wr->imm_data); break;
        case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, key, remote); break;
        case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, remote, wr->wr.atomic.compare_add); break;
        default: ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, remote, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
        }
        if (wr->send_flags & IBV_SEND_INLINE)
            ibv_wr_set_inline_data(qp, (void *)(uintptr_t)wr->sg_list->addr, wr->sg_list->length);
        else if (wr->num_sge == 1)
            ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
        else
            ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
    }
    return aborts ? (ibv_wr_abort(qp), ECANCELED) : ibv_wr_complete(qp);
}

static int post_one_by_one(struct ibv_qp *qp, int count, struct ibv_send_wr **bad)
{
    int error = 0;
    for (int i = 0; i < count && !error; i++)
        wrs[i].next = NULL, error = ibv_post_send(qp, &wrs[i], bad);
    return error;
}

/* Posts a list, which may overflow the queue, hold an invalid request or fail at the receiver.
 * Returns whether its end will complete. */
static bool post_list(int q)
{
    int depth = run.cap.max_send_wr, fault = below(12), count = 1 + below(depth < 12 ? depth : 12), taken = count;
    bool has_read = false;
    if (fault < 2 && depth + 2 <= MAX_LIST)
        count = depth + 2, taken = depth;
    for (int i = 0; i < count; i++)
        invent(q, i, &has_read);
    wrs[count - 1].next = NULL;
    struct ibv_send_wr *victim = &wrs[below(count)], *bad = NULL;
    if (fault == 2) {
        victim->send_flags &= ~IBV_SEND_INLINE;
        victim->num_sge = run.cap.max_send_sge + 1, taken = victim - wrs;
    } else if (fault == 3 && !is_plain) {
        sges[victim - wrs][0] = span(&sender, q * PART, max_length);
        victim->opcode = IBV_WR_RDMA_WRITE, victim->num_sge = 1, victim->wr.rdma.rkey = 0x7fffff00;
        victim->send_flags = (victim->send_flags & IBV_SEND_SIGNALED) | IBV_SEND_FENCE;
        run.broken[q] = true;
    }
    if (taken)
        wrs[taken - 1].wr_id = END_OF_ROUND, wrs[taken - 1].send_flags |= IBV_SEND_SIGNALED;
    int error = run.new_post ? post_by_calls(run.near[q], fault == 4)
              : fault > 4    ? post_one_by_one(run.near[q], count, &bad)
                             : ibv_post_send(run.near[q], wrs, &bad);
    /* The error code of ibv_wr_complete is each provider's own. */
    printf("qp %d posts %d: error %d at %td\n", q, count, run.new_post ? error != 0 : error, error && bad ? bad - wrs : -1);
    /* All of this is the program's again. */
    memset(wrs, 0xee, sizeof wrs), memset(sges, 0xee, sizeof sges), memset(inline_data, 0xee, sizeof inline_data);
    return run.new_post ? !error : taken > 0;
}

static int poll_some(struct ibv_wc *wcs, int most)
{
    struct ibv_cq_ex *cq = run.cq_ex;
    if (!cq)
        return ibv_poll_cq(run.cq, most, wcs);
    if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
        return 0;
    /* One at a time: rxe loses its place when ibv_next_poll finds nothing. */
    *wcs = (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status, .opcode = ibv_wc_read_opcode(cq),
                           .byte_len = ibv_wc_read_byte_len(cq), .qp_num = ibv_wc_read_qp_num(cq)};
    ibv_end_poll(cq);
    return 1;
}

static void record(int q, const char *side, const struct ibv_wc *wc)
{
    char *end = run.log[q] + strlen(run.log[q]);
    end += sprintf(end, "  %d %s %lx status %d", q, side, wc->wr_id, wc->status);
    if (!wc->status)
        end += sprintf(end, " opcode %d bytes %u", wc->opcode, wc->byte_len);
    sprintf(end, " immediate %x\n", !wc->status && wc->wc_flags & IBV_WC_WITH_IMM ? wc->imm_data : 0);
}

static int take_completions(int most, int *ends)
{
    struct ibv_wc wcs[4];
    int count = poll_some(wcs, most);
    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        record(wcs[i].qp_num == run.near[1]->qp_num, "sent", &wcs[i]);
        *ends -= wcs[i].wr_id == END_OF_ROUND;
    }
    return count;
}

static void take_event(void)
{
    struct ibv_cq *cq;
    void *user;
    CHECK(!ibv_get_cq_event(run.channel, &cq, &user) && cq == run.cq);
    ibv_ack_cq_events(cq, 1);
}

/* An event loop: it arms, polls until nothing is left, and sleeps. It may do other work before it
 * takes an event, and it leaves events behind whose completions it has polled. */
static void await_in_event_loop(int ends)
{
    for (int turns = 0; ends; turns++) {
        CHECK(!ibv_req_notify_cq(run.cq, 0));
        usleep(turns % 3 * 3000);
        while (take_completions(1 + turns % 4, &ends))
            ;
        if (ends) {
            CHECK(poll(&(struct pollfd){run.channel->fd, POLLIN, 0}, 1, 20000) == 1);
            take_event();
        }
    }
}

static void await(int ends)
{
    for (int polls = 0, is_armed = 0; ends; polls++) {
        CHECK(polls < 20000);
        if (take_completions(1 + polls % 4, &ends))
            continue;
        if (!run.channel)
            usleep(2000);
        else if ((is_armed = !is_armed))
            CHECK(!ibv_req_notify_cq(run.cq, 0));
        else
            take_event();
    }
}

static uint64_t digest(const struct host *host)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < MEMORY / 8; i++)
        sum = (sum ^ sum >> 29 ^ ((uint64_t *)host->memory)[i]) * 0x9e3779b97f4a7c15ull;
    return sum;
}

static void play_round(void)
{
    int ends = 0, used[QPS] = {0};
    for (int q = 0; q < QPS; q++)
        ends += post_list(q);
    run.arms_first ? await_in_event_loop(ends) : await(ends);
    CHECK(!poll_some(&(struct ibv_wc){0}, 1));
    /* Whether a broken receiver has flushed yet is a matter of time. */
    for (struct ibv_wc wc; ibv_poll_cq(run.far_cq, 1, &wc) == 1;) {
        int q = wc.qp_num == run.far[1]->qp_num;
        if (!wc.status)
            record(q, "received", &wc), used[q]++;
    }
    for (int q = 0; q < QPS; q++) {
        fputs(run.log[q], stdout), run.log[q][0] = 0;
        while (!run.broken[q] && used[q]--)
            post_receive(q);
    }
}

static void bring_up_lanes(void)
{
    for (int i = 0; i < 4 * QPS; i++) {
        struct ibv_sge sge = span(&sender, 0, LONG);
        struct ibv_send_wr wr = {.wr_id = END_OF_ROUND, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
                                 .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {(uintptr_t)receiver.memory, receiver.mr->rkey}};
        CHECK(!ibv_poll_cq(run.far_cq, 1, &(struct ibv_wc){0}));
        CHECK(!ibv_post_send(run.near[i % QPS], &wr, &(struct ibv_send_wr *){0}));
        run.arms_first ? await_in_event_loop(1) : await(1);
    }
}

int main(int count, char **arguments)
{
    CHECK(count >= 3);
    max_length = count > 3 ? LONG : SHORT, is_plain = count > 4;
    sender = open_host("rxe1"), receiver = open_host("rxe0");
    for (size_t i = 0; i < MEMORY / 4; i++)
        ((uint32_t *)sender.memory)[i] = below(~0u), ((uint32_t *)receiver.memory)[i] = below(~0u);
    for (int seed = atoi(arguments[1]); seed <= atoi(arguments[2]); seed++) {
        printf("seed %d: ", seed);
        state = seed * 0x9e3779b97f4a7c15ull;
        set_up();
        if (max_length == LONG)
            bring_up_lanes();
        for (int round = 0; round < ROUNDS; round++)
            play_round();
        tear_down();
        printf("memory %lx %lx\n", digest(&sender), digest(&receiver));
    }
    close_host(&sender), close_host(&receiver);
}
