/* A libmlx5 whose NIC moves no data. As in rdma-core's, its own calls reach the provider without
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

enum { RING = 2048, NIC_KHZ = 156250 };

struct cq {
    struct ibv_cq_ex public;
    unsigned produced, consumed, is_armed;
    struct entry { uint64_t id, due; uint32_t qpn; } ring[RING], current;
};

static unsigned handles, queues_in_use;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct cq *cq = (struct cq *)qp->send_cq;
    if (rtt)
        share_link(now());
    for (; wr; wr = wr->next, ((struct qp *)qp)->attr.sq_psn++) {
        if (wr->wr.rdma.remote_addr == 0xdead)
            raise(SIGALRM);
        if (wr->wr.rdma.remote_addr == 0xcace)
            pthread_testcancel();
        uint64_t *due = NULL;
        if (wr->send_flags & IBV_SEND_SIGNALED) {
            if (cq->produced - cq->consumed == (unsigned)cq->public.cqe)
                abort();
            struct entry *entry = &cq->ring[cq->produced++ % RING];
            *entry = (struct entry){wr->wr_id, 0, qp->qp_num}, due = &entry->due;
        }
        if (rtt)
            enqueue(&queues[qp->handle % queues_in_use], wr->sg_list->length, due);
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
    return cq->consumed++, next;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
    int count = 0;
    for (struct entry *entry; count < room && (entry = take((struct cq *)cq));)
        wc[count++] = (struct ibv_wc){.wr_id = entry->id, .opcode = IBV_WC_RDMA_WRITE, .qp_num = entry->qpn};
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
    *qp = (struct qp){{context, .send_cq = init->send_cq, .handle = handles++, .qp_type = init->qp_type}};
    qp->public.qp_num = 100 + qp->public.handle;
    return &qp->public;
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
    return provider_of(context->device)->create_qp(context, (struct ibv_qp_init_attr *)init);
}

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t mask) { return 0; }

struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *command, size_t length, void *answer, size_t room)
{
    return answer;
}
