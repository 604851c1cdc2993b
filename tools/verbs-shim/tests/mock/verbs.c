/* A libibverbs that needs no kernel. It loads the provider at the path PROVIDER. */
#include "mock.h"
#include <dlfcn.h>
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_get_device_list
#undef ibv_reg_mr

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[2];
    list[0] = dlsym(dlopen(PROVIDER, RTLD_NOW), "mock_device");
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) { return provider_of(device)->open(device); }
int ibv_close_device(struct ibv_context *context) { return !provider_of(context->device); }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){.vendor_id = 0x02c9, .max_cqe = 1 << 22};
    return !provider_of(context->device);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    ((struct ibv_port_attr *)attr)->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    *gid = (union ibv_gid){.raw = {[10] = 255, 255, 127, 0, 0, 1}};
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends))
        abort();
    *channel = (struct ibv_comp_channel){context, ends[0]};
    /* All of a context's events go to its latest channel. */
    context->async_fd = ends[1];
    return channel;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
    return read(channel->fd, cq, sizeof *cq) == sizeof *cq ? 0 : -1;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector)
{
    struct ibv_cq *cq = provider_of(context->device)->create_cq(context, size);
    cq->cq_context = user, cq->channel = channel;
    return cq;
}

/* As on ionic, hns and erdma. */
int ibv_resize_cq(struct ibv_cq *cq, int size) { return EOPNOTSUPP; }
int ibv_destroy_cq(struct ibv_cq *cq) { return !provider_of(cq->context->device); }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct ibv_qp *qp = provider_of(pd->context->device)->create_qp(pd->context, init);
    if (qp)
        qp->pd = pd;
    return qp;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return calloc(1, sizeof(struct ibv_mr));
}

int ibv_dereg_mr(struct ibv_mr *mr) { return free(mr), 0; }

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    qp->state = ((struct qp *)qp)->attr.qp_state = attr->qp_state;
    if (mask & IBV_QP_AV)
        ((struct qp *)qp)->attr.ah_attr = attr->ah_attr, ((struct qp *)qp)->attr.dest_qp_num = attr->dest_qp_num;
    return !provider_of(qp->context->device);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
    *attr = ((struct qp *)qp)->attr;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) { return !provider_of(qp->context->device); }
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return NULL; }
