/* What programs do besides posting and polling. Each case must pass with the library and without. */
#include "pair.h"
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { LONG = 128 * KIB, SETTLE_MS = 50, THREADS = 4, POSTS = 6, CROWD = 12 };

static struct host sender, receiver;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq, *far_cq;
static struct link { struct ibv_qp *near, *far; } first;

static void join(struct link link)
{
    connect_to(link.near, &receiver, link.far->qp_num);
    connect_to(link.far, &sender, link.near->qp_num);
}

static struct link new_link(void)
{
    struct ibv_qp_init_attr near = {.send_cq = cq, .recv_cq = cq, .cap = {31, 4, 1, 1}, .qp_type = IBV_QPT_RC}, far = near;
    far.send_cq = far.recv_cq = far_cq;
    struct link link = {ibv_create_qp(sender.pd, &near), ibv_create_qp(receiver.pd, &far)};
    CHECK(link.near && link.far);
    join(link);
    return link;
}

static void drop_link(struct link link) { CHECK(!ibv_destroy_qp(link.near) && !ibv_destroy_qp(link.far)); }

static void post(struct ibv_qp *qp, struct ibv_send_wr wr)
{
    struct ibv_send_wr *bad;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static void write_to(struct ibv_qp *qp, uint64_t id, size_t offset, uint32_t length, unsigned flags)
{
    struct ibv_sge sge = span(&sender, offset, length);
    post(qp, (struct ibv_send_wr){.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
                                  .send_flags = flags, .wr.rdma = {(uintptr_t)receiver.memory + offset, receiver.mr->rkey}});
}

static void expect(uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion(cq);
    CHECK(wc.wr_id == id && wc.status == status);
}

/* Makes no call of verbs. */
static void await_memory(size_t length)
{
    for (int looks = 0; memcmp(sender.memory, receiver.memory, length); looks++) {
        CHECK(looks < 500);
        usleep(20000);
    }
}

static int has_event(int milliseconds) { return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, milliseconds); }

static void take_event(void)
{
    struct ibv_cq *evented;
    void *user;
    CHECK(!ibv_get_cq_event(channel, &evented, &user) && evented == cq && user == &first);
    ibv_ack_cq_events(cq, 1);
}

static void held_work_leaves_while_the_program_sleeps(void)
{
    write_to(first.near, 1, 0, 2 * LONG, 0);
    await_memory(2 * LONG);
}

static void unsignalled_work_raises_no_event(void)
{
    struct ibv_wc wc;
    CHECK(!ibv_req_notify_cq(cq, 0));
    write_to(first.near, 1, 0, LONG, 0);
    await_memory(LONG);
    CHECK(!has_event(SETTLE_MS) && !ibv_poll_cq(cq, 1, &wc));
    write_to(first.near, 2, 0, LONG, IBV_SEND_SIGNALED);
    CHECK(has_event(10000));
    take_event();
    CHECK(ibv_poll_cq(cq, 1, &wc) == 1 && wc.wr_id == 2 && !has_event(SETTLE_MS));
}

static void each_event_has_its_completion(void)
{
    struct ibv_wc wc;
    for (int i = 0; i < 4; i++) {
        CHECK(!ibv_req_notify_cq(cq, 0));
        write_to(first.near, i, 0, i % 2 ? 8 : LONG, IBV_SEND_SIGNALED);
        take_event();
        CHECK(ibv_poll_cq(cq, 1, &wc) == 1 && wc.wr_id == (uint64_t)i);
    }
    write_to(first.near, 9, 0, LONG, IBV_SEND_SIGNALED);
    expect(9, IBV_WC_SUCCESS);
    CHECK(!has_event(SETTLE_MS));
}

/* The first event is stale by the time that it is taken. The second arming must still count. */
static void an_event_that_is_taken_late_leaves_the_queue_armed(void)
{
    for (uint64_t id = 0; id < 4; id += 2) {
        CHECK(!ibv_req_notify_cq(cq, 0));
        write_to(first.near, id, 0, id ? LONG : 8, IBV_SEND_SIGNALED);
        expect(id, IBV_WC_SUCCESS);
        CHECK(!ibv_req_notify_cq(cq, 0) && has_event(10000));
        take_event();
        write_to(first.near, id + 1, 0, LONG, IBV_SEND_SIGNALED);
        CHECK(has_event(10000));
        take_event();
        expect(id + 1, IBV_WC_SUCCESS);
    }
}

static void a_server_has_hundreds_of_channels_under_the_usual_limit(void)
{
    static struct ibv_comp_channel *channels[400];
    struct rlimit before;
    CHECK(!getrlimit(RLIMIT_NOFILE, &before) && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, before.rlim_max}));
    int sockets[400];
    for (int i = 0; i < 400; i++)
        CHECK((channels[i] = ibv_create_comp_channel(sender.context)) && (sockets[i] = dup(0)) >= 0);
    for (int i = 0; i < 400; i++)
        CHECK(!ibv_destroy_comp_channel(channels[i]) && !close(sockets[i]));
    CHECK(!setrlimit(RLIMIT_NOFILE, &before));
}

static void a_non_blocking_channel_does_not_block(void)
{
    struct ibv_cq *evented;
    void *user;
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(cq, 0));
    write_to(first.near, 1, 0, LONG, IBV_SEND_SIGNALED);
    CHECK(ibv_get_cq_event(channel, &evented, &user) == -1 && errno == EAGAIN);
    CHECK(has_event(10000));
    take_event();
    expect(1, IBV_WC_SUCCESS);
}

static void only_a_solicited_message_raises_a_solicited_event(void)
{
    struct ibv_recv_wr receive = {.wr_id = 7}, *bad;
    CHECK(!ibv_post_recv(first.near, &receive, &bad) && !ibv_req_notify_cq(cq, 1));
    write_to(first.near, 1, 0, LONG, IBV_SEND_SIGNALED);
    await_memory(LONG);
    CHECK(!has_event(SETTLE_MS));
    post(first.far, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SOLICITED});
    take_event();
    expect(1, IBV_WC_SUCCESS), expect(7, IBV_WC_SUCCESS);
}

static void on_alarm(int signal) { (void)signal; }

static void signals_end_or_restart_a_wait_as_asked(void)
{
    struct ibv_cq *evented;
    void *user;
    CHECK(!ibv_req_notify_cq(cq, 0));
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    CHECK(ibv_get_cq_event(channel, &evented, &user) == -1 && errno == EINTR);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    write_to(first.near, 1, 0, LONG, IBV_SEND_SIGNALED);
    take_event();
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void *wait_for_event(void *unused)
{
    take_event();
    return unused;
}

static void a_waiting_thread_can_be_cancelled(void)
{
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, wait_for_event, NULL));
    usleep(1000);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    held_work_leaves_while_the_program_sleeps();
}

static void *post_until_cancelled(void *unused)
{
    pthread_cancel(pthread_self());
    for (;;)
        ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), write_to(first.near, 1, 0, 8 * KIB, 0);
    return unused;
}

/* A post to rxe is a write(2), and so a cancellation point. */
static void a_pending_cancel_ends_the_thread_and_nothing_else(void)
{
    pthread_t thread;
    void *result;
    write_to(first.near, 1, 0, LONG, 0);
    CHECK(!pthread_create(&thread, NULL, post_until_cancelled, NULL));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    await_memory(LONG);
}

static void *post_many(void *number)
{
    for (uint64_t id = (uintptr_t)number * POSTS, end = id + POSTS; id < end; id++, usleep(300))
        write_to(first.near, id, id * 16 * KIB, 16 * KIB, IBV_SEND_SIGNALED);
    return NULL;
}

static void threads_share_a_queue(void)
{
    pthread_t threads[THREADS];
    uint64_t done[THREADS] = {0};
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, post_many, (void *)i));
    for (int i = 0; i < THREADS * POSTS; i++) {
        struct ibv_wc wc = next_completion(cq);
        CHECK(!wc.status && wc.wr_id % POSTS == done[wc.wr_id / POSTS]++);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(!memcmp(sender.memory, receiver.memory, THREADS * POSTS * 16 * KIB));
}

static void many_queues_share_a_small_cq(void)
{
    struct link links[CROWD];
    for (int i = 0; i < CROWD; i++)
        links[i] = new_link();
    for (int i = 0; i < CROWD; i++)
        write_to(links[i].near, 1, i * 32 * KIB, 32 * KIB, IBV_SEND_SIGNALED);
    for (int i = 0; i < CROWD; i++)
        expect(1, IBV_WC_SUCCESS);
    CHECK(!memcmp(sender.memory, receiver.memory, CROWD * 32 * KIB));
    for (int i = 0; i < CROWD; i++)
        drop_link(links[i]);
}

/* A child's own devices are paced as any process's. */
static void write_from_new_devices(void)
{
    sender = open_host("rxe1"), receiver = open_host("rxe0");
    cq = ibv_create_cq(sender.context, 4, NULL, NULL, 0), far_cq = ibv_create_cq(receiver.context, 4, NULL, NULL, 0);
    memset(sender.memory, 5, LONG);
    write_to(new_link().near, 2, 0, LONG, 0);
}

static void a_process_ends_with_its_last_thread(void)
{
    int status;
    if (!fork()) {
        write_from_new_devices();
        await_memory(LONG);
        pthread_exit(NULL);
    }
    CHECK(wait(&status) > 0 && !status);
}

static void a_real_time_thread_may_spin_on_memory(void)
{
    int status;
    if (!fork()) {
        CHECK(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){5}));
        write_from_new_devices();
        alarm(10);
        while (!((volatile unsigned char *)receiver.memory)[LONG - 1])
            ;
        exit(0);
    }
    CHECK(wait(&status) > 0 && !status);
}

static void a_forked_child_leaves_the_parents_work_alone(void)
{
    int status;
    write_to(first.near, 1, 0, 2 * LONG, IBV_SEND_SIGNALED);
    if (!fork()) {
        write_from_new_devices();
        await_memory(LONG);
        exit(0);
    }
    CHECK(wait(&status) > 0 && !status);
    await_memory(2 * LONG);
    expect(1, IBV_WC_SUCCESS);
}

static void the_error_state_flushes_each_request_once(void)
{
    for (int i = 0; i < 8; i++)
        write_to(first.near, i, 0, 4 * LONG, i % 2 ? IBV_SEND_SIGNALED : 0);
    set_state(first.near, IBV_QPS_ERR);
    write_to(first.near, 8, 0, LONG, 0);
    for (int i = 0; i <= 8; i++)
        expect(i, IBV_WC_WR_FLUSH_ERR);
    usleep(SETTLE_MS * 1000);
    CHECK(!ibv_poll_cq(cq, 1, &(struct ibv_wc){0}));
}

static void pending_work_goes_with_its_qp(void)
{
    struct link doomed = new_link();
    write_to(doomed.near, 1, LONG, LONG, IBV_SEND_SIGNALED);
    drop_link(doomed);
    write_to(first.near, 2, 0, LONG, IBV_SEND_SIGNALED);
    expect(2, IBV_WC_SUCCESS);
}

static void a_reset_qp_starts_afresh(void)
{
    write_to(first.near, 1, LONG, LONG, IBV_SEND_SIGNALED);
    set_state(first.near, IBV_QPS_RESET), set_state(first.far, IBV_QPS_RESET);
    usleep(500000);
    join(first);
    write_to(first.near, 2, 0, LONG, IBV_SEND_SIGNALED);
    expect(2, IBV_WC_SUCCESS);
    CHECK(!memcmp(sender.memory, receiver.memory, LONG));
}

static void a_busy_qp_raises_no_event_and_keeps_its_attributes(void)
{
    struct ibv_qp_attr attr;
    struct ibv_async_event event;
    CHECK(!fcntl(sender.context->async_fd, F_SETFL, O_NONBLOCK));
    write_to(first.near, 1, 0, LONG, IBV_SEND_SIGNALED);
    for (int polls = 0; !ibv_poll_cq(cq, 1, &(struct ibv_wc){0}); polls++, usleep(2000)) {
        CHECK(polls < 5000 && !ibv_query_qp(first.near, &attr, IBV_QP_STATE | IBV_QP_AV, &(struct ibv_qp_init_attr){0}));
        CHECK(attr.qp_state == IBV_QPS_RTS && !attr.ah_attr.grh.flow_label);
    }
    CHECK(ibv_get_async_event(sender.context, &event) == -1 && errno == EAGAIN);
}

static void binds_keep_their_place_in_the_queue(void)
{
    struct ibv_mw *one = ibv_alloc_mw(sender.pd, IBV_MW_TYPE_1), *two = ibv_alloc_mw(sender.pd, IBV_MW_TYPE_2);
    struct ibv_mw_bind_info binding = {sender.mr, (uintptr_t)sender.memory, MEMORY, IBV_ACCESS_REMOTE_READ};
    CHECK(one && two);
    write_to(first.near, 1, 0, LONG, IBV_SEND_SIGNALED);
    CHECK(!ibv_bind_mw(first.near, one, &(struct ibv_mw_bind){2, IBV_SEND_SIGNALED, binding}));
    post(first.near, (struct ibv_send_wr){.wr_id = 3, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                          .bind_mw = {two, ibv_inc_rkey(two->rkey), binding}});
    two->rkey = ibv_inc_rkey(two->rkey);
    for (int id = 1; id <= 3; id++)
        expect(id, IBV_WC_SUCCESS);
    for (struct ibv_mw **window = (struct ibv_mw *[]){one, two, NULL}; *window; window++) {
        struct ibv_sge sge = span(&receiver, LONG, 8);
        post(first.far, (struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
                                             .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {binding.addr, (*window)->rkey}});
        CHECK(!next_completion(far_cq).status && !ibv_dealloc_mw(*window));
    }
}

#define RUN(habit) run(#habit, habit)

static void run(const char *name, void (*habit)(void))
{
    fprintf(stderr, "%s\n", name);
    memset(receiver.memory, 0, MEMORY);
    CHECK(channel = ibv_create_comp_channel(sender.context));
    CHECK((cq = ibv_create_cq(sender.context, 31, &first, channel, 0)) && cq->channel == channel);
    CHECK(far_cq = ibv_create_cq(receiver.context, 31, NULL, NULL, 0));
    first = new_link();
    habit();
    CHECK(ibv_destroy_comp_channel(channel) == EBUSY && ibv_destroy_cq(cq) == EBUSY);
    drop_link(first);
    CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_cq(far_cq) && !ibv_destroy_comp_channel(channel));
}

/* Spinning costs the lab real time, so that case runs only with an argument. */
int main(int count, char **arguments)
{
    if (count > 1)
        return a_real_time_thread_may_spin_on_memory(), 0;
    sender = open_host("rxe1"), receiver = open_host("rxe0");
    for (size_t i = 0; i < MEMORY; i++)
        sender.memory[i] = i % 251 + 1;
    RUN(held_work_leaves_while_the_program_sleeps);
    RUN(unsignalled_work_raises_no_event);
    RUN(each_event_has_its_completion);
    RUN(an_event_that_is_taken_late_leaves_the_queue_armed);
    RUN(a_server_has_hundreds_of_channels_under_the_usual_limit);
    RUN(a_process_ends_with_its_last_thread);
    RUN(a_non_blocking_channel_does_not_block);
    RUN(only_a_solicited_message_raises_a_solicited_event);
    RUN(signals_end_or_restart_a_wait_as_asked);
    RUN(a_waiting_thread_can_be_cancelled);
    RUN(a_pending_cancel_ends_the_thread_and_nothing_else);
    RUN(threads_share_a_queue);
    RUN(many_queues_share_a_small_cq);
    RUN(a_forked_child_leaves_the_parents_work_alone);
    RUN(pending_work_goes_with_its_qp);
    RUN(a_reset_qp_starts_afresh);
    RUN(a_busy_qp_raises_no_event_and_keeps_its_attributes);
    RUN(binds_keep_their_place_in_the_queue);
    RUN(the_error_state_flushes_each_request_once);
    close_host(&sender), close_host(&receiver);
}
