/* A libibverbs.so.1 whose one device does no work: a signalled request completes as it is posted. */
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { RING = 1024 };
static struct ibv_wc ring[RING];
static unsigned produced, consumed;
static struct ibv_device device = {.name = "idle0"};
static struct verbs_context whole;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    for (; wr; wr = wr->next)
        if (wr->send_flags & IBV_SEND_SIGNALED)
            ring[produced++ % RING] = (struct ibv_wc){.wr_id = wr->wr_id, .opcode = IBV_WC_RDMA_WRITE, .qp_num = qp->qp_num};
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
    int count = 0;
    while (count < room && consumed != produced)
        wc[count++] = ring[consumed++ % RING];
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) { return 0; }

struct ibv_context *ibv_open_device(struct ibv_device *unused)
{
    whole.sz = sizeof whole;
    whole.context = (struct ibv_context){&device, {.post_send = post_send, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq},
                                         .abi_compat = __VERBS_ABI_IS_EXTENDED};
    return &whole.context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) { return attr->max_cqe = 1 << 20, 0; }
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) { return 0; }
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) { return 0; }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return NULL; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, eventfd(0, 0)};
    return channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector)
{
    static struct ibv_cq cq;
    return cq = (struct ibv_cq){context, channel, user, .handle = 1, .cqe = size}, &cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    static struct ibv_qp qp;
    return qp = (struct ibv_qp){pd->context, .handle = 2, .qp_num = 17, .qp_type = init->qp_type}, &qp;
}
