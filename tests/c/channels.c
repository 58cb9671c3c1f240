/* Completion channels, and blocking on them and on asynchronous events. */
#include "support.h"

#include <sys/epoll.h>

#define CHANNEL .with_channel = true

/* Takes and acknowledges the next event, which must be for this end's receives. */
#define EXPECT_NOTICE(end)                                                                         \
    ({                                                                                             \
        CHECK(readable((end)->recv_cq->channel->fd, PATIENCE_SECONDS * 1000));                     \
        OK(take_notice(end));                                                                      \
    })
#define EXPECT_NO_NOTICE(end) (settle(), CHECK(!readable((end)->recv_cq->channel->fd, 0)))

/* Returns 0 or errno. */
static int take_notice(struct end *end) {
    struct ibv_cq *cq;
    void *cq_context;
    int result = ibv_get_cq_event(end->recv_cq->channel, &cq, &cq_context);
    if (result != 0) {
        CHECK_EQ(result, -1);
        return errno;
    }
    CHECK(cq == end->recv_cq);
    CHECK(cq_context == cq->cq_context);
    ibv_ack_cq_events(cq, 1);
    return 0;
}

static void send_with_flags(struct end *a, struct end *b, enum ibv_wr_opcode opcode, int flags) {
    struct work message = work(a, 1, opcode, 100);
    message.wr.send_flags |= flags;
    RECEIVE(b, 1, 1000);
    COMPLETE(a, message);
}

BUFFER_CASE(arming_gives_one_event) {
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        note("type %d", type);
        PAIR(a, b, CHANNEL, .type = type);
        EXPECT_NO_NOTICE(b);
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        EXPECT_NO_NOTICE(b);
        for (int round = 0; round < 2; round++) {
            send_with_flags(a, b, IBV_WR_SEND, 0);
            EXPECT_NOTICE(b);
            /* The completion is there by the time of its event. */
            struct ibv_wc wc;
            CHECK_EQ(ibv_poll_cq(b->recv_cq, 1, &wc), 1);
            DELIVER(a, b);
            EXPECT_NO_NOTICE(b);
            OK(ibv_req_notify_cq(b->recv_cq, 0));
        }
    }
}

BUFFER_CASE(send_completion_gives_an_event) {
    struct ibv_pd *pd = open_pd(FIRST);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(pd->context));
    struct ibv_cq *cq = MUST(ibv_create_cq(pd->context, 16, pd, channel, 0)), *notified;
    struct end *a = open_end(FIRST, OPTIONS(.pd = pd, .send_cq = cq));
    struct end *b = open_end(LAST, OPTIONS());
    connect_ends(a, b);
    /* The second request has to wait for its receive, and its poster only sleeps. */
    for (int late = 0; late < 2; late++) {
        void *cq_context;
        OK(ibv_req_notify_cq(cq, 0));
        POST(a, work(a, 1, late ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 100));
        if (late)
            RECEIVE(b, 1, 100);
        OK(ibv_get_cq_event(channel, &notified, &cq_context));
        CHECK(notified == cq && cq_context == pd);
        ibv_ack_cq_events(cq, 1);
        EXPECT_OK(cq, 1);
    }
}

BUFFER_CASE(solicited_only_waits_for_a_solicited_message) {
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM};
    PAIR(a, b, CHANNEL);
    for (int i = 0; i < COUNT(opcodes); i++) {
        OK(ibv_req_notify_cq(b->recv_cq, 1));
        send_with_flags(a, b, opcodes[i], 0);
        EXPECT_OK(b->recv_cq, 1);
        EXPECT_NO_NOTICE(b);
        send_with_flags(a, b, opcodes[i], IBV_SEND_SOLICITED);
        EXPECT_NOTICE(b);
        EXPECT_OK(b->recv_cq, 1);
    }
}

CASE(solicited_only_wakes_for_an_error) {
    PAIR(a, b, CHANNEL);
    RECEIVE(b, 1, 100);
    OK(ibv_req_notify_cq(b->recv_cq, 1));
    set_state(b, IBV_QPS_ERR);
    EXPECT_NOTICE(b);
    EXPECT_FLUSHED(b->recv_cq, 1);

    OK(ibv_req_notify_cq(b->recv_cq, 1));
    RECEIVE(b, 2, 100);
    EXPECT_NOTICE(b);
    EXPECT_FLUSHED(b->recv_cq, 2);
}

CASE(arming_for_any_completion_outranks_solicited_only) {
    PAIR(a, b, CHANNEL);
    for (int first = 0; first < 2; first++) {
        OK(ibv_req_notify_cq(b->recv_cq, first));
        OK(ibv_req_notify_cq(b->recv_cq, !first));
        DELIVER(a, b);
        EXPECT_NOTICE(b);
    }
}

CASE(nonblocking_channel_gives_eagain_until_poll_reports_it) {
    PAIR(a, b, CHANNEL);
    set_nonblocking(b->channel->fd);
    for (int round = 0; round < 3; round++) {
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        CHECK_EQ(take_notice(b), EAGAIN);
        DELIVER(a, b);
        EXPECT_NOTICE(b);
        CHECK(!readable(b->channel->fd, 0));
    }
}

static void wait_with_epoll(uint32_t trigger) {
    PAIR(a, b, CHANNEL);
    set_nonblocking(b->channel->fd);
    int epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN | trigger};
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, b->channel->fd, &event));
    for (int round = 0; round < 5; round++) {
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 0);
        DELIVER(a, b);
        CHECK_EQ(epoll_wait(epoll, &event, 1, PATIENCE_SECONDS * 1000), 1);
        if (trigger != EPOLLET)
            CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 1);
        OK(take_notice(b));
    }
}

CASE(channel_works_under_level_triggered_epoll) {
    wait_with_epoll(0);
}

CASE(channel_works_under_edge_triggered_epoll) {
    wait_with_epoll(EPOLLET);
}

CASE(events_of_several_cqs_come_in_order) {
    struct ibv_pd *pd = open_pd(LAST);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(pd->context));
    struct end *a[3], *b[3];
    for (int i = 0; i < COUNT(b); i++) {
        struct ibv_cq *cq = MUST(ibv_create_cq(pd->context, 16, &b[i], channel, 0));
        a[i] = open_end(FIRST, OPTIONS());
        b[i] = open_end(LAST, OPTIONS(.pd = pd, .recv_cq = cq));
        connect_ends(a[i], b[i]);
    }
    /* A CQ that is armed again before its event is read has two events waiting. */
    const int order[] = {2, 0, 2, 1, 0};
    for (int i = 0; i < COUNT(order); i++) {
        OK(ibv_req_notify_cq(b[order[i]]->recv_cq, 0));
        DELIVER(a[order[i]], b[order[i]]);
    }
    for (int i = 0; i < COUNT(order); i++) {
        note("event %d", i);
        EXPECT_NOTICE(b[order[i]]);
    }
    EXPECT_NO_NOTICE(b[0]);
}

CASE(destroying_a_cq_discards_its_unread_event) {
    PAIR(a, b, CHANNEL);
    OK(ibv_req_notify_cq(b->recv_cq, 0));
    DELIVER(a, b);
    CHECK(readable(b->channel->fd, PATIENCE_SECONDS * 1000));
    OK(ibv_destroy_qp(b->qp));
    OK(ibv_destroy_cq(b->recv_cq));
    b->recv_cq = MUST(ibv_create_cq(b->context, 16, NULL, b->channel, 0));
    set_nonblocking(b->channel->fd);
    CHECK_EQ(take_notice(b), EAGAIN);
}

static atomic_int signals_handled;
static atomic_bool waiter_returned;

static void count_signal(int signal) {
    (void)signal;
    signals_handled++;
}

static void handle_sigusr1(int flags) {
    struct sigaction action = {.sa_handler = count_signal, .sa_flags = flags};
    OK(sigaction(SIGUSR1, &action, NULL));
}

/* The two waiters return 0 or errno. */
static void *wait_for_notice(void *end) {
    intptr_t result = take_notice(end);
    waiter_returned = true;
    return (void *)result;
}

static void *wait_for_async_event(void *end) {
    struct ibv_async_event event;
    intptr_t result = ibv_get_async_event(((struct end *)end)->context, &event) ? errno : 0;
    if (result == 0) {
        CHECK_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
        ibv_ack_async_event(&event);
    }
    waiter_returned = true;
    return (void *)result;
}

/* Gives the end both a completion event and an asynchronous one. */
static void wake_either_waiter(struct end *a, struct end *b) {
    OK(ibv_req_notify_cq(b->recv_cq, 0));
    DELIVER(a, b);
    POST(a, work_at(a, 1, IBV_WR_RDMA_WRITE, 100, b->buffer, b->mr->rkey ^ 1));
}

static void check_restart(void *(*wait)(void *)) {
    PAIR(a, b, CHANNEL);
    handle_sigusr1(SA_RESTART);
    pthread_t waiter = start_thread(wait, b);
    for (int sent = 1; sent <= 3; sent++) {
        settle();
        CHECK(!waiter_returned);
        OK(pthread_kill(waiter, SIGUSR1));
        AWAIT(signals_handled == sent);
    }
    wake_either_waiter(a, b);
    OK(join_thread(waiter));
}

static void check_interruption(void *(*wait)(void *)) {
    PAIR(a, b, CHANNEL);
    handle_sigusr1(0);
    pthread_t waiter = start_thread(wait, b);
    /* Repeated, because a signal may come before the thread blocks. */
    AWAIT((pthread_kill(waiter, SIGUSR1), settle(), waiter_returned));
    CHECK_EQ(join_thread(waiter), EINTR);
    wake_either_waiter(a, b);
    OK(wait(b));
}

static void check_cancellation(void *(*wait)(void *)) {
    PAIR(a, b, CHANNEL);
    pthread_t waiter = start_thread(wait, b);
    settle();
    OK(pthread_cancel(waiter));
    CHECK(join_thread(waiter) == PTHREAD_CANCELED);
    /* The cancelled thread must not have kept a lock. */
    wake_either_waiter(a, b);
    OK(wait(b));
    close_end(b);
}

CASE(wait_for_a_completion_continues_under_sa_restart) {
    check_restart(wait_for_notice);
}

CASE(wait_for_a_completion_gives_eintr_without_sa_restart) {
    check_interruption(wait_for_notice);
}

CASE(wait_for_a_completion_can_be_cancelled) {
    check_cancellation(wait_for_notice);
}

CASE(wait_for_an_async_event_continues_under_sa_restart) {
    check_restart(wait_for_async_event);
}

CASE(wait_for_an_async_event_gives_eintr_without_sa_restart) {
    check_interruption(wait_for_async_event);
}

CASE(wait_for_an_async_event_can_be_cancelled) {
    check_cancellation(wait_for_async_event);
}

/* The usual loop of poll, arm, poll and sleep, which hangs if a wake-up is lost. */
static void sleep_until_received(struct end *end, int round) {
    struct ibv_wc wc;
    while (ibv_poll_cq(end->recv_cq, 1, &wc) == 0) {
        OK(ibv_req_notify_cq(end->recv_cq, 0));
        if (ibv_poll_cq(end->recv_cq, 1, &wc) != 0)
            break;
        OK(take_notice(end));
    }
    CHECK_EQ(wc.status, IBV_WC_SUCCESS);
    CHECK_EQ(wc.wr_id, round);
}

static void play_ping_pong(int link, void *serves) {
    struct end *end = open_end(serves ? FIRST : LAST, OPTIONS(CHANNEL));
    connect_over(link, end);
    RECEIVE(end, 0, 100);
    for (int round = 0; round < 500; round++) {
        RECEIVE(end, round + 1, 100);
        if (serves)
            COMPLETE(end, work(end, round, IBV_WR_SEND, 100));
        sleep_until_received(end, round);
        if (!serves)
            COMPLETE(end, work(end, round, IBV_WR_SEND, 100));
    }
    meet(link);
}

BUFFER_CASE(two_sleeping_processes_lose_no_wake_up) {
    struct child peer = spawn(play_ping_pong, NULL);
    play_ping_pong(peer.link, &peer);
    join(peer);
}

BUFFER_CASE(arming_over_an_unpolled_completion_gives_an_event) {
    PAIR(a, b, .with_channel = true);
    RECEIVE(b, 1, 8);
    COMPLETE(a, work(a, 1, IBV_WR_SEND, 8));
    OK(ibv_req_notify_cq(b->recv_cq, 1));
    CHECK(!readable(b->channel->fd, 0));
    OK(ibv_req_notify_cq(b->recv_cq, 0));
    OK(take_notice(b));

    RECEIVE(b, 2, 8);
    struct work solicited = work(a, 2, IBV_WR_SEND, 8);
    solicited.wr.send_flags |= IBV_SEND_SOLICITED;
    COMPLETE(a, solicited);
    OK(ibv_req_notify_cq(b->recv_cq, 1));
    OK(take_notice(b));

    EXPECT_OK(b->recv_cq, 1);
    EXPECT_OK(b->recv_cq, 2);
    OK(ibv_req_notify_cq(b->recv_cq, 0));
    CHECK(!readable(b->channel->fd, 0));
}

/* perftest's -e takes an event, arms, and polls once. It mistakes a second event for a completion. */
BUFFER_CASE(arming_before_the_poll_reports_only_later_completions) {
    PAIR(a, b, .with_channel = true);
    OK(ibv_req_notify_cq(b->recv_cq, 0));
    for (int round = 0; round < 6; round++) {
        int count = 1 + round % 2;
        for (int id = 0; id < count; id++) {
            RECEIVE(b, id, 8);
            COMPLETE(a, work(a, id, IBV_WR_SEND, 8));
        }
        OK(take_notice(b));
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        if (count == 2)
            OK(take_notice(b));
        CHECK(!readable(b->channel->fd, 0));
        for (int id = 0; id < count; id++)
            EXPECT_OK(b->recv_cq, id);
        OK(ibv_req_notify_cq(b->recv_cq, 0));
    }
}

CASE(each_channel_is_one_plain_descriptor) {
    struct ibv_context *context = open_device(FIRST);
    int outer = epoll_create1(0), inner = epoll_create1(0), before = count_descriptors();
    struct epoll_event in = {.events = EPOLLIN};
    OK(epoll_ctl(outer, EPOLL_CTL_ADD, inner, &in));
    static struct ibv_comp_channel *channels[800];
    for (int i = 0; i < COUNT(channels); i++) {
        channels[i] = MUST(ibv_create_comp_channel(context));
        OK(epoll_ctl(inner, EPOLL_CTL_ADD, channels[i]->fd, &in));
    }
    CHECK_EQ(count_descriptors(), before + COUNT(channels));
    for (int i = 0; i < COUNT(channels); i++)
        OK(ibv_destroy_comp_channel(channels[i]));
    CHECK_EQ(count_descriptors(), before);
    CHECK(!readable(outer, 0));
}

CASE(a_channel_with_o_async_raises_sigio) {
    PAIR(a, b, .with_channel = true);
    CHECK(signal(SIGIO, count_signal) != SIG_ERR);
    OK(fcntl(b->channel->fd, F_SETOWN, getpid()));
    OK(fcntl(b->channel->fd, F_SETFL, O_ASYNC));
    for (int round = 1; round <= 2; round++) {
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        DELIVER(a, b);
        AWAIT(signals_handled == round);
        OK(take_notice(b));
    }
}

CASE(a_channel_keeps_any_number_of_unread_events) {
    enum { EVENTS = 1000 };
    PAIR(a, b, .with_channel = true);
    for (int i = 0; i < EVENTS; i++) {
        OK(ibv_req_notify_cq(b->recv_cq, 0));
        DELIVER(a, b);
    }
    for (int i = 0; i < EVENTS; i++) {
        CHECK(readable(b->channel->fd, PATIENCE_SECONDS * 1000));
        OK(take_notice(b));
    }
    CHECK(!readable(b->channel->fd, 0));
}
