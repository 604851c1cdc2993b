/* The mock NIC's link. Queues that have work share it evenly, as if they took turns packet by packet. */
#include <stdint.h>
#include <stdlib.h>

enum { QUEUES = 512, QUEUE_LENGTH = 8192 };

/* Zero for a NIC whose posts complete at once. */
static uint64_t rtt;
static double nanos_per_byte;

static struct queue {
    unsigned head, tail;
    /* How much of the link's time it still needs, and where to say when it completes, if anywhere. */
    struct post { double nanos; uint64_t *due; } posts[QUEUE_LENGTH];
} queues[QUEUES], *busy_queues[QUEUES];
static unsigned busy;
/* The link has been shared out up to the first time, and has work until the second. */
static uint64_t shared_until, link_free_at;

static struct post *first_post(struct queue *queue) { return &queue->posts[queue->head % QUEUE_LENGTH]; }

static void share_link(uint64_t until)
{
    double left = until - shared_until;
    for (int has_sent = 1; busy && has_sent;) {
        double turn = left / busy;
        for (unsigned i = 0; i < busy; i++)
            turn = first_post(busy_queues[i])->nanos < turn ? first_post(busy_queues[i])->nanos : turn;
        left = left > turn * busy ? left - turn * busy : 0, has_sent = 0;
        for (unsigned i = busy; i--;) {
            struct queue *queue = busy_queues[i];
            struct post *post = first_post(queue);
            if ((post->nanos -= turn) > 0)
                continue;
            if (post->due)
                *post->due = until - (uint64_t)left + rtt;
            if (has_sent = 1, ++queue->head == queue->tail)
                busy_queues[i] = busy_queues[--busy];
        }
    }
    shared_until = until;
}

/* Call share_link first. */
static void enqueue(struct queue *queue, uint32_t bytes, uint64_t *due)
{
    if (queue->tail - queue->head == QUEUE_LENGTH)
        abort();
    if (queue->head == queue->tail)
        busy_queues[busy++] = queue;
    if (due)
        *due = UINT64_MAX;
    queue->posts[queue->tail++ % QUEUE_LENGTH] = (struct post){bytes * nanos_per_byte, due};
    link_free_at = (link_free_at > shared_until ? link_free_at : shared_until) + (uint64_t)(bytes * nanos_per_byte);
}

static int is_due(const uint64_t *due, uint64_t time)
{
    /* What left less than a round trip ago is not due anyway. */
    if (time >= shared_until + rtt)
        share_link(time);
    return *due <= time;
}
