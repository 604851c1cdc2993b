/* Preloaded, it passes rxe off as a ConnectX-5, on which perftest posts through ibv_qp_ex. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    typeof(&ibv_query_device) real = dlvsym(RTLD_NEXT, "ibv_query_device", "IBVERBS_1.1");
    int error = real(context, attr);
    attr->vendor_part_id = 4119;
    return error;
}
