/* What the mock libibverbs and its one provider share, as rdma-core's driver.h does.
 * COPY numbers a build of the pair: the private parts of two builds do not go together. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <stdlib.h>

struct provider {
    int copy;
    struct ibv_context *(*open)(struct ibv_device *);
    struct ibv_cq *(*create_cq)(struct ibv_context *, int size);
    struct ibv_qp *(*create_qp)(struct ibv_context *, struct ibv_qp_init_attr *);
};

struct device {
    struct ibv_device public;
    const struct provider *provider;
};

struct qp {
    struct ibv_qp public;
    /* Its sq_psn counts the posts that the provider has had. */
    struct ibv_qp_attr attr;
};

static inline const struct provider *provider_of(struct ibv_device *device)
{
    const struct provider *provider = ((struct device *)device)->provider;
    if (provider->copy != COPY)
        abort();
    return provider;
}
