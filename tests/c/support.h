/*
 * The harness of the C behaviour tests. Each NAME.c is one program:
 *
 *   cc -std=gnu11 -O1 -Wall -Wextra -Werror -pthread NAME.c support*.c -libverbs
 *
 * `PROGRAM --list` names its cases and `PROGRAM CASE` runs one. A case has a process to itself, so
 * it frees only what it means to test the freeing of. Include this header first.
 */
#ifndef SUPPORT_H
#define SUPPORT_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define PAGE ((size_t)getpagesize())
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* ---- Cases ---- */

/*
 * softib has the kernel copy PLAIN memory. Peers map a SHARED file, and with --memory share whole
 * private PAGES too.
 */
enum buffer_kind { PLAIN, PAGES, SHARED };
extern enum buffer_kind buffer_kind;

void add_case(const char *name, void (*run)(void), enum buffer_kind kind);

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name, PAGES); }    \
    static void name(void)

/* NAME.plain, NAME.pages and NAME.shared, which differ in the buffers that open_end() allocates. */
#define BUFFER_CASE(name)                                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_case(#name ".plain", name, PLAIN);                                                     \
        add_case(#name ".pages", name, PAGES);                                                     \
        add_case(#name ".shared", name, SHARED);                                                   \
    }                                                                                              \
    static void name(void)

/* ---- Checks ---- */

#define STRING_(x) #x
#define STRING(x) STRING_(x)
#define HERE __FILE__ ":" STRING(__LINE__)

__attribute__((noreturn, format(printf, 2, 3))) void fail(const char *at, const char *format, ...);

/* Says what a loop is trying. A failure in the same thread prints the latest note. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : fail(HERE, "%s is false (errno: %m)", #condition))

#define COMPARE(left, relation, right, text)                                                       \
    ({                                                                                             \
        long long left_ = (long long)(left), right_ = (long long)(right);                          \
        if (!(left_ relation right_))                                                              \
            fail(HERE, "expected %s, saw %lld (%#llx) and %lld (%#llx)", text, left_, left_,       \
                 right_, right_);                                                                  \
    })
#define CHECK_EQ(left, right) COMPARE(left, ==, right, #left " == " #right)
#define CHECK_GE(left, right) COMPARE(left, >=, right, #left " >= " #right)
#define CHECK_LE(left, right) COMPARE(left, <=, right, #left " <= " #right)
#define OK(call) COMPARE(call, ==, 0, #call " == 0")

/* The value of a call that must not return NULL. */
#define MUST(call)                                                                                 \
    ({                                                                                             \
        __auto_type made_ = (call);                                                                \
        if (!made_)                                                                                \
            fail(HERE, "%s failed: %m", #call);                                                    \
        made_;                                                                                     \
    })

/* A call that must return NULL and set errno to `error`. */
#define REFUSED(call, error)                                                                       \
    ({                                                                                             \
        errno = 0;                                                                                 \
        if (call)                                                                                  \
            fail(HERE, "%s succeeded, expected %s", #call, #error);                                \
        if (errno != (error))                                                                      \
            fail(HERE, "%s gave errno %d (%m), expected %s", #call, errno, #error);                \
    })

/* How long anything that should happen may take on a busy machine. */
#define PATIENCE_SECONDS 10
/* How long a whole case may take. An emulated processor gets longer. */
#ifndef HANG_SECONDS
#define HANG_SECONDS 30
#endif

#define AWAIT(condition)                                                                           \
    for (double since_ = now(); !(condition);)                                                     \
    if (!keep_waiting(since_))                                                                     \
    fail(HERE, "gave up waiting for %s", #condition)

double now(void);
bool keep_waiting(double since);
/* Gives something that must not happen the time to happen. */
void settle(void);
bool readable(int fd, int milliseconds);
void set_nonblocking(int fd);

/* ---- Memory ---- */

/* The pattern depends on the seed and the position, and holds no zero. */
uint8_t pattern_byte(size_t index, unsigned seed);
void fill(void *memory, size_t length, unsigned seed);
void check_pattern(const char *at, const void *memory, size_t length, unsigned seed);
void check_zero(const char *at, const void *memory, size_t length);
#define CHECK_PATTERN(...) check_pattern(HERE, __VA_ARGS__)
#define CHECK_ZERO(...) check_zero(HERE, __VA_ARGS__)

uint8_t *map_pages(size_t length);
/* A memfd of that name and length, and a shared mapping of all of a file. */
int create_memfd(const char *name, size_t length);
uint8_t *map_file_shared(int fd, size_t length);

struct mapping {
    char permissions[5], name[256], flags[256];
};
struct mapping mapping_at(const void *address);
bool is_adopted(const void *address);
bool adoption_expected(void);
int count_mappings(void);
/* Those whose file has `name` somewhere in its path. */
int count_mappings_of(const char *name);
int count_descriptors(void);
int count_adopted_ranges(const void *start, size_t length);

/* ---- Processes and threads ---- */

struct child {
    pid_t pid;
    int link; /* a stream socket to the other process */
};
struct child spawn(void (*run)(int link, void *argument), void *argument);
void join(struct child child);
void join_killed(struct child child);
void tell(int link, const void *data, size_t length);
void hear(int link, void *data, size_t length);
/* Returns once both processes have called it. */
void meet(int link);

pthread_t start_thread(void *(*run)(void *), void *argument);
void *join_thread(pthread_t thread);

/* ---- Connections ---- */

#define PORT 1
#define QKEY 0x11223344
#define GRH_BYTES 40
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)

enum side { FIRST, LAST };

struct options {
    enum ibv_qp_type type;
    size_t size; /* of the buffer; PAGES rounds it up to four or more whole pages */
    int depth, sges, inline_size, cq_size;
    bool signal_all, with_channel;
    uint64_t send_ops; /* if not 0, the queue pair comes from ibv_create_qp_ex() */
    uint32_t create_flags, psn;
    enum ibv_mtu mtu; /* 0 for the port's */
    int access, timeout, retry_cnt, rnr_retry, min_rnr_timer, rd_atomic, dest_rd_atomic;
    /* Objects to share instead of creating. */
    struct ibv_pd *pd;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
};

/* The defaults, overridden by any designated initialisers given. */
#pragma GCC diagnostic ignored "-Woverride-init"
#define OPTIONS(...)                                                                               \
    ((struct options){.type = IBV_QPT_RC, .size = 2 * KIB, .depth = 32, .sges = 4,                 \
                      .inline_size = 64, .cq_size = 255, .psn = 0x1234, .access = REMOTE_ACCESS,   \
                      .timeout = 18, .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 12,          \
                      .rd_atomic = 4, .dest_rd_atomic = 4, __VA_ARGS__})

/* With so little inline data, a queue is granted exactly the depth that it asks for. */
#define EXACT_DEPTH(power_of_two) .depth = (power_of_two), .inline_size = 32

/* 17 ms, and seven tries of it, for cases that wait for the retries to run out. */
#define SHORT_TIMEOUT 12
#define IMPATIENT .timeout = SHORT_TIMEOUT, .retry_cnt = 6

/* What one end tells the other. */
struct address {
    union ibv_gid gid;
    uint16_t lid;
    uint32_t qpn, psn, rkey;
    uint64_t buffer;
};

/* A queue pair with its own CQs and a zeroed, registered buffer. */
struct end {
    struct options options;
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel; /* of recv_cq */
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_qp *qp;
    struct ibv_qp_cap cap;
    struct ibv_ah *ah;
    struct ibv_mr *mr;
    uint8_t *buffer;
    /* The memfd behind the buffer, or zero. */
    int file;
    size_t size;
    struct address self, peer;
};

struct ibv_context *open_device(enum side side);
struct ibv_pd *open_pd(enum side side);
struct ibv_device_attr limits_of(struct ibv_context *context);
struct ibv_srq *create_srq(struct ibv_pd *pd, int depth);
/* Leaves the queue pair in Init. */
struct end *open_end(enum side side, struct options options);
void close_end(struct end *end);

struct ibv_ah_attr route_to_peer(const struct end *end, bool global);
/* Valid values for every attribute, from the end's options and peer. */
struct ibv_qp_attr attributes_for(const struct end *end, enum ibv_qp_state state);
/* The attributes that the way up from Reset to RTS requires on entering `state`. */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
void advance(struct end *end, enum ibv_qp_state state);
void set_state(struct end *end, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct end *end);
void connect_to(struct end *end, struct address peer);

/* A peer maps a shared file only once the kernel has copied this often for it. */
#define COPIES_BEFORE_MAPPING 16

/* Connects and warms up: softib may carry a connection's first messages by another path. */
void connect_ends(struct end *a, struct end *b);
/* The same between two processes, both of which call it. */
void connect_over(int link, struct end *end);
/* Takes both through Reset and connects them again. */
void reconnect_ends(struct end *a, struct end *b);

/* Declares two connected ends, one on each adapter. */
#define PAIR(a, b, ...)                                                                            \
    struct end *a = open_end(FIRST, OPTIONS(__VA_ARGS__));                                         \
    struct end *b = open_end(LAST, OPTIONS(__VA_ARGS__));                                          \
    connect_ends(a, b)

/* ---- Work ---- */

/* A send request. `sge` is its list unless wr.sg_list names another. */
struct work {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
};

struct ibv_sge slice(const struct end *end, size_t offset, size_t length);
/* A signaled request between the start of the end's buffer and the start of its peer's. */
struct work work(const struct end *end, uint64_t id, enum ibv_wr_opcode opcode, size_t length);
/* The same for a one-sided request aimed at another region. */
struct work work_at(const struct end *end, uint64_t id, enum ibv_wr_opcode opcode, size_t length,
                    const void *remote, uint32_t rkey);
/* The same request with other local bytes. */
struct work with_local(struct work work, const void *local, uint32_t lkey);
int try_post(struct end *end, struct work work);
/* Posts with one call. On an error, `bad` gets the index that bad_wr names. */
int try_post_chain(struct end *end, struct work *works, int count, int *bad);
/* Posts to the end's SRQ if it has one. */
int try_receive(struct end *end, uint64_t id, struct ibv_sge *list, int count);

#define POST(end, request) OK(try_post(end, request))
#define RECEIVE_INTO(end, id, sge) OK(try_receive(end, id, (struct ibv_sge[]){sge}, 1))
#define RECEIVE(end, id, length) RECEIVE_INTO(end, id, slice(end, 0, length))

struct ibv_wc next_completion(const char *at, struct ibv_cq *cq);
struct ibv_wc expect(const char *at, struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status);
void expect_empty(const char *at, struct ibv_cq *cq);
struct ibv_wc complete(const char *at, struct end *end, struct work work);
void deliver(const char *at, struct end *from, struct end *to);
#define NEXT(cq) next_completion(HERE, cq)
#define EXPECT(cq, id, status) expect(HERE, cq, id, status)
#define EXPECT_OK(cq, id) expect(HERE, cq, id, IBV_WC_SUCCESS)
#define EXPECT_FLUSHED(cq, id) expect(HERE, cq, id, IBV_WC_WR_FLUSH_ERR)
#define EXPECT_EMPTY(cq) expect_empty(HERE, cq)
/* Posts a request and waits for it to succeed. */
#define COMPLETE(end, request) complete(HERE, end, request)
/* Sends one message and checks that it is the next to arrive, intact. */
#define DELIVER(from, to) deliver(HERE, from, to)
/* Posts a request that must fail, and connects the ends again. */
#define BREAKS(from, to, request, status)                                                          \
    ({                                                                                             \
        struct work failing_ = (request);                                                          \
        POST(from, failing_);                                                                      \
        EXPECT((from)->send_cq, failing_.wr.wr_id, status);                                        \
        reconnect_ends(from, to);                                                                  \
    })
#define EXPECT_STATE(end, state) CHECK_EQ(state_of(end), state)

/* ---- Asynchronous events ---- */

/* The caller acknowledges the event. */
struct ibv_async_event next_event(const char *at, struct ibv_context *context);
void expect_event(const char *at, struct ibv_context *context, enum ibv_event_type type,
                  const void *object);
void expect_no_event(const char *at, struct ibv_context *context);
#define NEXT_EVENT(context) next_event(HERE, context)
#define EXPECT_EVENT(context, type, object) expect_event(HERE, context, type, object)
#define EXPECT_NO_EVENT(context) expect_no_event(HERE, context)

#endif
