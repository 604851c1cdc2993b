/* NCCL's proxy threads at both ends of a link, played in turn by one thread. Every 3 us each polls 16 CQs. The sender
 * keeps eight 512 KiB writes with immediate posted to each of 8 QPs, and the receiver answers each with a clear-to-send.
 * Prints for each stretch of time the percentage of it that each end spent in verbs, and the Gb/s received. */
#include "common.h"

enum { CQS = 16, BUSY = 8, DEPTH = 8, SIZE = 512 << 10, CLEAR_TO_SEND = 64 };
enum { PERIOD_NS = 3000, STRETCH_NS = 2000000, STRETCHES = 400, WARM_UP = 200 };

static struct ibv_qp *senders[CQS], *receivers[CQS];

static void send_message(int i)
{
    static uint64_t posted[BUSY];
    struct ibv_send_wr wr = {.sg_list = &(struct ibv_sge){4096, SIZE}, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                             .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {(posted[i]++ % DEPTH + 1) * SIZE}}, *bad;
    if (ibv_post_send(senders[i], &wr, &bad))
        abort();
}

static void serve_senders(void)
{
    struct ibv_wc wcs[4];
    for (int i = 0; i < CQS; i++)
        for (int count = ibv_poll_cq(senders[i]->send_cq, 4, wcs); count--;)
            send_message(i);
}

/* Returns how many messages have arrived. */
static int serve_receivers(void)
{
    static unsigned answers[BUSY];
    struct ibv_wc wcs[4];
    int arrived = 0;
    for (int i = 0; i < CQS; i++)
        for (int count = ibv_poll_cq(receivers[i]->recv_cq, 4, wcs); count--;) {
            if (!(wcs[count].opcode & IBV_WC_RECV))
                continue;
            struct ibv_send_wr wr = {.sg_list = &(struct ibv_sge){4096, CLEAR_TO_SEND}, .num_sge = 1,
                                     .send_flags = ++answers[i] % 128 ? 0 : IBV_SEND_SIGNALED}, *bad;
            if (wcs[count].byte_len != SIZE || ibv_post_send(receivers[i], &wr, &bad))
                abort();
            arrived++;
        }
    return arrived;
}

int main(void)
{
    for (int i = 0; i < CQS; i++) {
        senders[i] = new_qp(), receivers[i] = new_qp();
        connect_to(senders[i], receivers[i]->qp_num), connect_to(receivers[i], senders[i]->qp_num);
    }
    serve_receivers();
    for (int i = 0; i < BUSY * DEPTH; i++)
        send_message(i % BUSY);
    for (int stretch = -WARM_UP; stretch < STRETCHES; stretch++) {
        double start = now(), began = start, sending = 0, receiving = 0, arrived = 0;
        while (began < start + STRETCH_NS) {
            serve_senders();
            double turned = now();
            arrived += serve_receivers();
            double next = began + PERIOD_NS, ended = now();
            sending += turned - began, receiving += ended - turned;
            for (began = ended; began < next;)
                began = now();
        }
        double length = began - start;
        if (stretch >= 0)
            printf("%f %f %f\n", 100 * sending / length, 100 * receiving / length, arrived * SIZE * 8 / length);
    }
}
