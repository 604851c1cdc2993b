/* loader LIBRARY SIZE COUNT DEVICE...: each device sends to rxe0 by WRITE with immediate.
 *
 * Like NCCL, it is not linked to libibverbs: it opens it by name, finds versioned symbols, and posts
 * through the context's table. It prints the byte_len that the receiver saw last. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

static void *library;
#define LOADED(name) ((typeof(&name))dlvsym(library, #name, "IBVERBS_1.1"))
#undef ibv_reg_mr
#define ibv_get_device_list LOADED(ibv_get_device_list)
#define ibv_free_device_list LOADED(ibv_free_device_list)
#define ibv_get_device_name LOADED(ibv_get_device_name)
#define ibv_open_device LOADED(ibv_open_device)
#define ibv_close_device LOADED(ibv_close_device)
#define ibv_query_gid LOADED(ibv_query_gid)
#define ibv_alloc_pd LOADED(ibv_alloc_pd)
#define ibv_dealloc_pd LOADED(ibv_dealloc_pd)
#define ibv_reg_mr LOADED(ibv_reg_mr)
#define ibv_dereg_mr LOADED(ibv_dereg_mr)
#define ibv_create_cq LOADED(ibv_create_cq)
#define ibv_create_qp LOADED(ibv_create_qp)
#define ibv_modify_qp LOADED(ibv_modify_qp)
#include "pair.h"

enum { MAX_SENDERS = 8, MAX_COUNT = 64 };

int main(int words, char **word)
{
    CHECK(words > 4 && words - 4 <= MAX_SENDERS && (library = dlopen(word[1], RTLD_NOW)));
    int size = atoi(word[2]), count = atoi(word[3]), senders = words - 4;
    CHECK(size <= MEMORY && count <= MAX_COUNT);
    struct host receiver = open_host("rxe0"), hosts[MAX_SENDERS];
    struct ibv_cq *far_cq = ibv_create_cq(receiver.context, MAX_SENDERS * MAX_COUNT, NULL, NULL, 0);
    struct ibv_qp *qps[MAX_SENDERS];
    for (int s = 0; s < senders; s++) {
        hosts[s] = open_host(word[4 + s]);
        for (int i = 0; i < size; i++)
            hosts[s].memory[i] = i % 251 + 1;
        struct ibv_cq *cq = ibv_create_cq(hosts[s].context, MAX_COUNT, NULL, NULL, 0);
        struct ibv_qp_init_attr near = {.send_cq = cq, .recv_cq = cq, .cap = {512, MAX_COUNT, 1, 1}, .qp_type = IBV_QPT_RC}, far = near;
        far.send_cq = far.recv_cq = far_cq;
        struct ibv_qp *peer = ibv_create_qp(receiver.pd, &far);
        CHECK(peer && (qps[s] = ibv_create_qp(hosts[s].pd, &near)));
        connect_to(qps[s], &receiver, peer->qp_num);
        connect_to(peer, &hosts[s], qps[s]->qp_num);
        for (int i = 0; i < count; i++)
            CHECK(!ibv_post_recv(peer, &(struct ibv_recv_wr){.wr_id = i}, &(struct ibv_recv_wr *){0}));
    }
    for (int i = 0; i < count * senders; i++) {
        struct ibv_sge sge = span(&hosts[i % senders], 0, size);
        struct ibv_send_wr wr = {.wr_id = i / senders, .sg_list = &sge, .num_sge = 1, .imm_data = i / senders,
                                 .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SIGNALED,
                                 .wr.rdma = {(uintptr_t)receiver.memory, receiver.mr->rkey}}, *bad;
        CHECK(!ibv_post_send(qps[i % senders], &wr, &bad));
    }
    struct ibv_wc wc = {0};
    for (int i = 0; i < count * senders; i++) {
        wc = next_completion(far_cq);
        CHECK(!wc.status && wc.imm_data == wc.wr_id);
        CHECK(i || !memcmp(receiver.memory, hosts[0].memory, size));
    }
    printf("%u\n", wc.byte_len);
    for (int i = 0; i < count * senders; i++) {
        wc = next_completion(qps[i % senders]->send_cq);
        CHECK(!wc.status && wc.wr_id == (uint64_t)(i / senders));
    }
}
