/* Sends messages through NCCL's own RDMA transport, which needs no GPU, and checks them.
 *
 *     nccl [-n MESSAGES] [-s BYTES,...] [-d DEPTH] [-p MICROSECONDS] [-S FILE | -R FILE] SENDER:RECEIVER...
 *
 * Each SENDER:RECEIVER, such as rxe1:rxe0, is a connection that carries MESSAGES messages, whose
 * sizes are taken from -s in rotation, with DEPTH of them in flight. One thread serves every
 * connection, as NCCL's proxy does, but it sleeps for -p between polls, so that the lab can skip
 * idle time. It prints JSON, with the throughput of each connection and of all together, and the
 * longest time for which no byte of a connection arrived. SIGUSR1 ends it after the messages under way.
 *
 * With -S it is only the sender of one connection, and with -R only the receiver. They meet in FILE.
 *
 *     nccl -r RANK -w FOLDER [-c MICROSECONDS] [-n ...] [-s ...] [-d ...] [-p ...] DEVICE...
 *
 * is one rank of a ring over the DEVICEs, whose processes meet in FOLDER. As in an allreduce, an
 * iteration computes for -c and then has 2 * (ranks - 1) steps, each of which needs the message of
 * the step before. SIGUSR1 makes its GPU hang: it goes on polling and receiving, but sends no more.
 * SIGUSR2 makes its host hang before the next iteration, of which it then posts nothing at all.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define FAIL(...) (fprintf(stderr, "nccl: " __VA_ARGS__), fputc('\n', stderr), exit(1))
#define CALL(call)                                             \
    do {                                                       \
        int result = (call);                                   \
        if (result)                                            \
            FAIL("%s gave NCCL's error %d", #call, result);    \
    } while (0)

enum { KIB = 1024, MAX_CONNECTIONS = 64, MAX_SIZES = 16, MAX_DEPTH = 32 };
enum { HANDLE_BYTES = 128, HOST_MEMORY = 1, NO_TRAFFIC_CLASS = -1 };

/* NCCL's table for network plugins, as far as it is used here. Three calls changed in 2.28. */
enum { FIRST_WITH_CONTEXT = 22800 };
struct properties {
    char *name;
    char unused[1024];
};
struct net {
    const char *name;
    union {
        int (*init)(void **context, uint64_t id, int *traffic_class, void *logger, void *profiler);
        int (*old_init)(void *logger, void *profiler);
    };
    int (*devices)(int *count);
    int (*properties)(int device, struct properties *);
    union {
        int (*listen)(void *context, int device, void *handle, void **listener);
        int (*old_listen)(int device, void *handle, void **listener);
    };
    union {
        int (*connect)(void *context, int device, void *handle, void **comm, void **offload);
        int (*old_connect)(int device, int *traffic_class, void *handle, void **comm, void **offload);
    };
    int (*accept)(void *listener, void **comm, void **offload);
    int (*reg_mr)(void *comm, void *data, size_t size, int kind, void **mr);
    void *reg_dma_buf;
    int (*dereg_mr)(void *comm, void *mr);
    int (*isend)(void *comm, void *data, size_t size, int tag, void *mr, void *profile, void **request);
    int (*irecv)(void *comm, int count, void **data, size_t *sizes, int *tags, void **mrs,
                 void **profiles, void **request);
    void *iflush;
    int (*test)(void *request, int *done, int *sizes);
    int (*close_send)(void *comm);
    int (*close_recv)(void *comm);
    int (*close_listen)(void *listener);
};

/* One end of a connection. Message m has the slot m % depth in `memory` and `requests`. */
struct end {
    void *comm, *mr, *requests[MAX_DEPTH];
    char *memory;
    long posted, completed;
};

struct connection {
    const char *name;
    struct end sender, receiver;
    long filled, bytes;
    /* The words of the oldest message that have arrived. */
    long arrived;
    double seconds, arrived_at, longest_stall;
};

static struct net *net;
static void *context;
static int version, traffic_class = NO_TRAFFIC_CLASS, sends = 1, receives = 1;
static const char *meeting_file;
static volatile sig_atomic_t is_ending;
/* In a ring: how many messages may be sent and received so far. */
static long may_send = LONG_MAX, may_receive = LONG_MAX, rank = -1, compute_us;
static struct connection connections[MAX_CONNECTIONS];

static long messages = 4, depth = 8, pause_us = 500, slot_bytes, size_count = 4;
/* One is no multiple of a packet, a chunk or a word. */
static long sizes[MAX_SIZES] = {512 * KIB, 256 * KIB, 1024 * KIB, 300007};

/* The table is not exported, but the library's file keeps its local symbols. */
static void *local_symbol(void *library, const char *name)
{
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map))
        FAIL("%s", dlerror());
    int file = open(map->l_name, O_RDONLY);
    char *image = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    if (image == MAP_FAILED)
        FAIL("cannot read %s: %m", map->l_name);
    close(file);
    Elf64_Ehdr *header = (void *)image;
    Elf64_Shdr *sections = (void *)(image + header->e_shoff);
    for (Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (section->sh_type != SHT_SYMTAB)
            continue;
        const char *names = image + sections[section->sh_link].sh_offset;
        Elf64_Sym *symbols = (void *)(image + section->sh_offset);
        for (size_t i = 0; i < section->sh_size / sizeof *symbols; i++)
            if (ELF64_ST_TYPE(symbols[i].st_info) == STT_OBJECT && !strcmp(names + symbols[i].st_name, name))
                return (void *)(map->l_addr + symbols[i].st_value);
    }
    FAIL("%s has no symbol %s", map->l_name, name);
}

static void load_transport(void)
{
    void *library = dlopen("libnccl.so.2", RTLD_LAZY);
    if (!library)
        FAIL("%s", dlerror());
    net = local_symbol(library, "ncclNetIb");
    CALL(((int (*)(int *))dlsym(library, "ncclGetVersion"))(&version));
    CALL(version < FIRST_WITH_CONTEXT ? net->old_init(NULL, NULL) : net->init(&context, 0, &traffic_class, NULL, NULL));
}

static int device_named(const char *name, size_t length)
{
    int count;
    CALL(net->devices(&count));
    for (int device = 0; device < count; device++) {
        struct properties properties;
        CALL(net->properties(device, &properties));
        if (strlen(properties.name) == length && !strncmp(properties.name, name, length))
            return device;
    }
    FAIL("NCCL found no device %.*s", (int)length, name);
}

static void register_memory(struct end *end)
{
    size_t bytes = (depth < messages ? depth : messages) * slot_bytes;
    if (!(end->memory = aligned_alloc(4096, bytes)))
        FAIL("no memory");
    CALL(net->reg_mr(end->comm, end->memory, bytes, HOST_MEMORY, &end->mr));
}

/* The receiver writes its handle, and the sender waits for it. */
static void share_handle(char *handle)
{
    int file = open(meeting_file, O_RDWR | O_CREAT, 0600);
    if (file < 0 || (receives && write(file, handle, HANDLE_BYTES) != HANDLE_BYTES))
        FAIL("%s: %m", meeting_file);
    while (pread(file, handle, HANDLE_BYTES, 0) != HANDLE_BYTES)
        usleep(10000);
    close(file);
}

static void open_connection(struct connection *connection, const char *name)
{
    const char *colon = strchr(name, ':');
    if (!colon)
        FAIL("%s is not SENDER:RECEIVER", name);
    int from = device_named(name, colon - name), to = device_named(colon + 1, strlen(colon + 1));
    struct end *sender = &connection->sender, *receiver = &connection->receiver;
    _Alignas(8) char handle[HANDLE_BYTES] = {0};
    void *listener, *offload = NULL;
    connection->name = name;
    int is_old = version < FIRST_WITH_CONTEXT;
    if (receives)
        CALL(is_old ? net->old_listen(to, handle, &listener) : net->listen(context, to, handle, &listener));
    if (meeting_file)
        share_handle(handle);
    while ((sends && !sender->comm) || (receives && !receiver->comm)) {
        if (sends && !sender->comm)
            CALL(is_old ? net->old_connect(from, &traffic_class, handle, &sender->comm, &offload)
                        : net->connect(context, from, handle, &sender->comm, &offload));
        if (receives && !receiver->comm)
            CALL(net->accept(listener, &receiver->comm, &offload));
        usleep(pause_us);
    }
    if (sends)
        register_memory(sender);
    if (receives) {
        CALL(net->close_listen(listener));
        register_memory(receiver);
    }
}

static void close_connection(struct connection *connection)
{
    if (sends) {
        CALL(net->dereg_mr(connection->sender.comm, connection->sender.mr));
        CALL(net->close_send(connection->sender.comm));
    }
    if (receives) {
        CALL(net->dereg_mr(connection->receiver.comm, connection->receiver.mr));
        CALL(net->close_recv(connection->receiver.comm));
    }
}

static long size_of(long message) { return sizes[message % size_count]; }

static uint64_t *slot_of(struct end *end, long message)
{
    return (uint64_t *)(end->memory + message % depth * slot_bytes);
}

/* Differs for every word of every message, in each of its bytes. */
static uint64_t word_at(struct connection *connection, long message, long index)
{
    uint64_t place = (uint64_t)(rank < 0 ? connection - connections + 1 : 1) << 56 | (uint64_t)message << 32 | index;
    return place * 0x9e3779b97f4a7c15;
}

static void fill(struct connection *connection, long message)
{
    uint64_t *words = slot_of(&connection->sender, message);
    for (long i = 0, count = (size_of(message) + 7) / 8; i < count; i++)
        words[i] = word_at(connection, message, i);
}

static void check_data(struct connection *connection, long message)
{
    uint64_t *words = slot_of(&connection->receiver, message);
    long size = size_of(message), whole = size / 8, i = 0;
    while (i < whole && words[i] == word_at(connection, message, i))
        i++;
    uint64_t last = word_at(connection, message, whole);
    if (i < whole || memcmp(&words[whole], &last, size % 8))
        FAIL("%s: message %ld is wrong at byte %ld", connection->name, message, i * 8);
}

static int has_room(struct end *end) { return end->posted < messages && end->posted - end->completed < depth; }

/* Whether the oldest request has just completed. NCCL must report its true size. */
static int oldest_completes(struct connection *connection, struct end *end)
{
    int done = 0, size = -1;
    if (end->completed < end->posted)
        CALL(net->test(end->requests[end->completed % depth], &done, &size));
    if (done && size != size_of(end->completed))
        FAIL("%s: message %ld has %ld bytes, but NCCL reports %d", connection->name, end->completed,
             size_of(end->completed), size);
    return done;
}

static void serve_receiver(struct connection *connection)
{
    struct end *end = &connection->receiver;
    for (; oldest_completes(connection, end); end->completed++) {
        check_data(connection, end->completed);
        connection->bytes += size_of(end->completed);
    }
    for (; has_room(end) && end->posted < may_receive; end->posted++) {
        /* As in NCCL, the receiver offers a whole slot, and learns the size from the sender. */
        void *data = slot_of(end, end->posted), **request = &end->requests[end->posted % depth];
        size_t room = slot_bytes;
        int tag = 0;
        *request = NULL;
        CALL(net->irecv(end->comm, 1, &data, &room, &tag, &end->mr, NULL, request));
        if (!*request)
            break;
    }
}

static void serve_sender(struct connection *connection)
{
    struct end *end = &connection->sender;
    while (oldest_completes(connection, end))
        end->completed++;
    for (; has_room(end) && end->posted < may_send; end->posted++) {
        void **request = &end->requests[end->posted % depth];
        if (connection->filled == end->posted)
            fill(connection, connection->filled++);
        CALL(net->isend(end->comm, slot_of(end, end->posted), size_of(end->posted), 0, end->mr, NULL, request));
        /* The receiver's clear-to-send has not come yet. */
        if (!*request)
            break;
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void watch_arrivals(struct connection *connection, long completed_before)
{
    long message = connection->receiver.completed, before = connection->arrived;
    volatile uint64_t *words = slot_of(&connection->receiver, message);
    if (message != completed_before)
        connection->arrived = 0, before = -1;
    while (connection->arrived < size_of(message) / 8 &&
           words[connection->arrived] == word_at(connection, message, connection->arrived))
        connection->arrived += 512;
    double time = now();
    if (time - connection->arrived_at > connection->longest_stall)
        connection->longest_stall = time - connection->arrived_at;
    if (connection->arrived != before)
        connection->arrived_at = time;
}

static void end_soon(int signal) { is_ending = signal; }

static void transfer(int count)
{
    for (struct connection *connection = connections; connection < connections + count; connection++)
        while (sends && connection->filled < depth && connection->filled < messages)
            fill(connection, connection->filled++);
    double start = now();
    for (int i = 0; i < count; i++)
        connections[i].arrived_at = start;
    for (int busy = count; busy; usleep(pause_us)) {
        if (is_ending) {
            messages = is_ending = 0;
            for (int i = 0; i < count; i++)
                if (connections[i].receiver.posted > messages)
                    messages = connections[i].receiver.posted;
        }
        for (struct connection *connection = connections; connection < connections + count; connection++) {
            if (connection->seconds)
                continue;
            if (receives) {
                long before = connection->receiver.completed;
                serve_receiver(connection);
                watch_arrivals(connection, before);
            }
            if (sends)
                serve_sender(connection);
            if ((!sends || connection->sender.completed == messages) &&
                (!receives || connection->receiver.completed == messages)) {
                connection->seconds = now() - start;
                busy--;
            }
        }
    }
}

/* A connection needs both of its ends at once, so even ranks send first and odd ones receive first. */
static void open_ring(char **devices, int ranks)
{
    const char *folder = meeting_file;
    for (int turn = 0; turn < 2; turn++) {
        char *name, *file;
        receives = !(sends = (rank + turn) % 2 == 0);
        int from = (rank + ranks - receives) % ranks;
        if (asprintf(&name, "%s:%s", devices[from], devices[(from + 1) % ranks]) < 0 || asprintf(&file, "%s/%d", folder, from) < 0)
            FAIL("no memory");
        meeting_file = file;
        open_connection(&connections[receives], name);
    }
}

static void run_ring(int ranks)
{
    struct connection *out = &connections[0], *in = &connections[1];
    long steps = 2 * (ranks - 1), first = 0;
    double start = now(), computed_at = start + compute_us / 1e6;
    for (may_send = may_receive = 0; out->sender.completed < messages || in->receiver.completed < messages; usleep(pause_us)) {
        if (out->sender.completed == first + steps && in->receiver.completed == first + steps)
            first += steps, computed_at = now() + compute_us / 1e6;
        if (now() >= computed_at && is_ending != SIGUSR2)
            may_receive = first + steps;
        if (may_receive > first && is_ending != SIGUSR1)
            may_send = in->receiver.completed < may_receive ? in->receiver.completed + 1 : may_receive;
        serve_receiver(in);
        serve_sender(out);
    }
    printf("{\"iteration_s\": %.4f}\n", (now() - start) * steps / messages);
}

static void report(int count)
{
    double bytes = 0, seconds = 0;
    printf("{\"connections\": [");
    for (struct connection *connection = connections; connection < connections + count; connection++) {
        printf("%s{\"name\": \"%s\", \"mbps\": %.3f, \"longest_stall\": %.4f}", connection == connections ? "" : ", ",
               connection->name, connection->bytes * 8e-6 / connection->seconds, connection->longest_stall);
        bytes += connection->bytes;
        if (connection->seconds > seconds)
            seconds = connection->seconds;
    }
    printf("], \"version\": %d, \"bytes\": %.0f, \"seconds\": %.4f, \"mbps\": %.3f}\n", version, bytes, seconds, bytes * 8e-6 / seconds);
}

static long number(const char *text, long most)
{
    char *rest;
    long value = strtol(text, &rest, 10);
    if (*rest || value < 1 || value > most)
        FAIL("%s is no number from 1 to %ld", text, most);
    return value;
}

static void parse_options(int argc, char **argv)
{
    for (int option; (option = getopt(argc, argv, "n:s:d:p:S:R:r:w:c:")) != -1;)
        switch (option) {
        case 'n': messages = number(optarg, 1 << 24); break;
        case 'd': depth = number(optarg, MAX_DEPTH); break;
        case 'p': pause_us = number(optarg, 999999); break;
        case 'S': meeting_file = optarg, receives = 0; break;
        case 'R': meeting_file = optarg, sends = 0; break;
        case 'r': rank = atol(optarg); break;
        case 'w': meeting_file = optarg; break;
        case 'c': compute_us = number(optarg, 1 << 30); break;
        case 's':
            for (size_count = 0; optarg && size_count < MAX_SIZES;)
                sizes[size_count++] = number(strsep(&optarg, ","), 1 << 30);
            break;
        default: exit(2);
        }
    for (int i = 0; i < size_count; i++)
        while (slot_bytes < sizes[i])
            slot_bytes += 4096;
}

int main(int argc, char **argv)
{
    parse_options(argc, argv);
    int count = argc - optind;
    if (count < 1 || count > MAX_CONNECTIONS)
        FAIL("give 1 to %d connections, such as rxe1:rxe0", MAX_CONNECTIONS);
    signal(SIGUSR1, end_soon);
    load_transport();
    if (rank >= 0) {
        if (rank >= count || !meeting_file)
            FAIL("a ring needs -w, and a device for each rank");
        signal(SIGUSR2, end_soon);
        open_ring(argv + optind, count);
        run_ring(count);
        return 0;
    }
    for (int i = 0; i < count; i++)
        open_connection(&connections[i], argv[optind + i]);
    transfer(count);
    for (int i = 0; i < count; i++)
        close_connection(&connections[i]);
    report(count);
}
