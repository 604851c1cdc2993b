/* A libmlx5 whose NIC moves no data but notes: WRITEs of up to 16 bytes to a QP of the same process.
 * A WRITE with immediate completes there when it does at its sender.
 * As in rdma-core's, its own calls reach the provider without
 * passing through ibv_open_device or ibv_create_qp. Like irdma, it cannot read the NIC's clock.
 *
 * MOCK_GBPS, MOCK_RTT_NS  QPs take turns on such a link; without them, posts complete at once
 * MOCK_ONE_QUEUE          posts leave in the order in which they came, whatever their QP
 * MOCK_STAMPS             it stamps completions; with "no-lid", it refuses InfiniBand's fields, and
 *                         with "no-qp" every QP on a CQ that has stamps
 *
 * A post to the remote address 0xdead raises SIGALRM, and one to 0xcace is a cancellation point. */
#include "mock.h"
#include "link.h"
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

enum { RING = 2048, NIC_KHZ = 156250, FIRST_QP = 100, MAX_QPS = 4096, LONGEST_NOTE = 16 };

struct cq {
    struct ibv_cq_ex public;
    unsigned produced, consumed, is_armed;
    struct entry {
        uint64_t id, due;
        uint32_t qpn, length, is_receive;
        /* What its completion does at the peer. */
        struct ibv_qp *receiver;
        void *note_to, *note_from;
    } ring[RING], current;
};

static unsigned handles, queues_in_use;
static struct ibv_qp *qps[MAX_QPS];

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static struct entry *add_entry(struct ibv_cq *public, struct entry entry)
{
    struct cq *cq = (struct cq *)public;
    if (cq->produced - cq->consumed == (unsigned)public->cqe)
        abort();
    cq->ring[cq->produced % RING] = entry;
    return &cq->ring[cq->produced++ % RING];
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct ibv_qp *peer = qps[((struct qp *)qp)->attr.dest_qp_num % MAX_QPS];
    if (rtt)
        share_link(now());
    for (; wr; wr = wr->next, ((struct qp *)qp)->attr.sq_psn++) {
        if (wr->wr.rdma.remote_addr == 0xdead)
            raise(SIGALRM);
        if (wr->wr.rdma.remote_addr == 0xcace)
            pthread_testcancel();
        uint64_t *due = NULL;
        struct entry entry = {wr->wr_id, 0, qp->qp_num, wr->num_sge ? wr->sg_list->length : 0};
        if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
            entry.receiver = peer;
        else if (peer && entry.length && entry.length <= LONGEST_NOTE)
            entry.note_to = (void *)wr->wr.rdma.remote_addr, entry.note_from = (void *)wr->sg_list->addr;
        if (wr->send_flags & IBV_SEND_SIGNALED)
            due = &add_entry(qp->send_cq, entry)->due;
        else if (entry.note_to)
            memcpy(entry.note_to, entry.note_from, entry.length);
        if (rtt)
            enqueue(&queues[qp->handle % queues_in_use], entry.length, due);
    }
    return 0;
}

static struct entry *take(struct cq *cq)
{
    struct entry *next = &cq->ring[cq->consumed % RING];
    if (cq->consumed == cq->produced || (rtt && !is_due(&next->due, now())))
        return NULL;
    /* Nothing runs between calls, so an event comes only when its completion is polled. */
    if (cq->is_armed)
        cq->is_armed = 0, send(cq->public.context->async_fd, &cq, sizeof cq, MSG_DONTWAIT);
    if (next->note_to)
        memcpy(next->note_to, next->note_from, next->length);
    if (next->receiver)
        add_entry(next->receiver->recv_cq, (struct entry){.qpn = next->receiver->qp_num, next->length, .is_receive = 1});
    return cq->consumed++, next;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
    int count = 0;
    for (struct entry *entry; count < room && (entry = take((struct cq *)cq));)
        wc[count++] = (struct ibv_wc){.wr_id = entry->id, .qp_num = entry->qpn, .byte_len = entry->is_receive * entry->length,
                                      .opcode = entry->is_receive ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RDMA_WRITE};
    return count;
}

static int next_poll(struct ibv_cq_ex *cq)
{
    struct entry *entry = take((struct cq *)cq);
    if (entry)
        ((struct cq *)cq)->current = *entry, cq->wr_id = entry->id, cq->status = IBV_WC_SUCCESS;
    return entry ? 0 : ENOENT;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return next_poll(cq); }
static void end_poll(struct ibv_cq_ex *cq) {}
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return IBV_WC_RDMA_WRITE; }
static uint32_t read_qp_num(struct ibv_cq_ex *cq) { return ((struct cq *)cq)->current.qpn; }
static uint64_t read_stamp(struct ibv_cq_ex *cq) { return ((struct cq *)cq)->current.due * (NIC_KHZ / 1e6) + 987654321; }
static int req_notify_cq(struct ibv_cq *cq, int solicited_only) { return ((struct cq *)cq)->is_armed = 1, 0; }

static struct ibv_cq *create_cq(struct ibv_context *context, int size)
{
    struct cq *cq = calloc(1, sizeof *cq);
    cq->public = (struct ibv_cq_ex){context, .handle = handles++, .cqe = size < RING ? size : RING};
    return ibv_cq_ex_to_cq(&cq->public);
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    if (attr->wc_flags & IBV_WC_EX_WITH_SLID && !strcmp(getenv("MOCK_STAMPS") ?: "", "no-lid"))
        return errno = EOPNOTSUPP, NULL;
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)create_cq(context, attr->cqe);
    cq->cq_context = attr->cq_context, cq->channel = attr->channel;
    cq->start_poll = start_poll, cq->next_poll = next_poll, cq->end_poll = end_poll, cq->read_opcode = read_opcode;
    cq->read_qp_num = attr->wc_flags & IBV_WC_EX_WITH_QP_NUM ? read_qp_num : NULL;
    cq->read_completion_ts = attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP ? read_stamp : NULL;
    return cq;
}

static struct ibv_qp *create_qp(struct ibv_context *context, struct ibv_qp_init_attr *init)
{
    if (((struct ibv_cq_ex *)init->send_cq)->read_completion_ts && !strcmp(getenv("MOCK_STAMPS") ?: "", "no-qp"))
        return errno = EOPNOTSUPP, NULL;
    struct qp *qp = aligned_alloc(128, 512);
    *qp = (struct qp){{context, .send_cq = init->send_cq, .recv_cq = init->recv_cq, .handle = handles++, .qp_type = init->qp_type}};
    qp->public.qp_num = FIRST_QP + qp->public.handle;
    return qps[qp->public.qp_num % MAX_QPS] = &qp->public;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    if (getenv("MOCK_STAMPS"))
        attr->completion_timestamp_mask = ~0ull >> 1, attr->hca_core_clock = NIC_KHZ;
    return 0;
}

static struct ibv_context *open_context(struct ibv_device *device)
{
    if (getenv("MOCK_GBPS"))
        nanos_per_byte = 8 / atof(getenv("MOCK_GBPS")), rtt = atoll(getenv("MOCK_RTT_NS"));
    queues_in_use = getenv("MOCK_ONE_QUEUE") ? 1 : QUEUES;
    struct verbs_context *whole = malloc(sizeof *whole);
    *whole = (struct verbs_context){.sz = sizeof *whole, .create_cq_ex = create_cq_ex, .query_device_ex = query_device_ex};
    whole->context = (struct ibv_context){device, {.post_send = post_send, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq},
                                          .cmd_fd = -1, .abi_compat = __VERBS_ABI_IS_EXTENDED};
    return &whole->context;
}

static const struct provider provider = {COPY, open_context, create_cq, create_qp};
struct device mock_device = {{.name = "mlx5_0"}, &provider};

struct ibv_context *mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr)
{
    return provider_of(device)->open(device);
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *init, struct mlx5dv_qp_init_attr *vendors)
{
    struct ibv_qp *qp = provider_of(context->device)->create_qp(context, (struct ibv_qp_init_attr *)init);
    if (qp)
        qp->pd = init->pd;
    return qp;
}

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t mask) { return 0; }

struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *command, size_t length, void *answer, size_t room)
{
    return answer;
}
