/* The subnet management agents, and the events that their changes raise. */
#include "mad.h"

#define PORT_INFO UMAD_SM_ATTR_PORT_INFO

static void expect_port_event(struct ibv_context *context, enum ibv_event_type type) {
    struct ibv_async_event event = NEXT_EVENT(context);
    CHECK_EQ(event.event_type, type);
    CHECK_EQ(event.element.port_num, PORT);
    ibv_ack_async_event(&event);
}

static void expect_timeout(struct datagram sent) {
    struct agent agent = open_agent(A, sent.header->mgmt_class, 0);
    post(agent, sent, 5, 0);
    CHECK_EQ(umad_status(take(agent).umad), ETIMEDOUT);
}

CASE(a_directed_route_is_followed_out_and_back) {
    struct datagram answer =
        ask_from_a(directed(UMAD_METHOD_GET, "183", UMAD_SM_ATTR_NODE_INFO, 0));
    struct umad_smp *smp = (struct umad_smp *)answer.mad;
    CHECK(be16toh(smp->status) == UMAD_SMP_DIRECTION && smp->hop_ptr == 0);
    CHECK_EQ(get(smp->return_path, 1, 3), 0x010801);
    CHECK_EQ(get(smp->data, 20, 8), be64toh(port_of(C).port_guid));
    /* A port without a cable, one that is not there, and a way through an adapter. */
    const char *dead_ends[] = {"15", "19", "122", "2"};
    for (int i = 0; i < COUNT(dead_ends); i++)
        expect_timeout(directed(UMAD_METHOD_GET, dead_ends[i], UMAD_SM_ATTR_NODE_INFO, 0));
}

CASE(a_directed_route_may_start_at_a_lid) {
    struct datagram sent = directed(UMAD_METHOD_GET, "3", UMAD_SM_ATTR_NODE_INFO, 0);
    ((struct umad_smp *)sent.mad)->dr_slid = htobe16(LID_OF(A));
    OK(umad_set_addr(sent.umad, get(smp_get(TO_RIGHT, PORT_INFO, 0), 16, 2), 0, 0, 0));
    CHECK_EQ(get(ask_from_a(sent).mad, SMP_DATA + 20, 8), be64toh(port_of(C).port_guid));
}

CASE(what_an_agent_cannot_do_is_refused_and_changes_nothing) {
    CHECK_EQ(status(ask_from_a(directed(UMAD_METHOD_GET, TO_D, UMAD_SM_ATTR_SWITCH_INFO, 0))),
             UMAD_STATUS_ATTR_NOT_SUPPORTED);
    CHECK_EQ(status(ask_from_a(directed(UMAD_METHOD_GET, TO_LEFT, PORT_INFO, 9))),
             UMAD_STATUS_INVALID_ATTR_VALUE);
    unsigned lid = LID_OF(D);
    uint8_t *info = port_settings(TO_D, 1);
    put(info, 16, 2, 50);
    info[32] |= IBV_PORT_INIT;
    CHECK_EQ(smp_set(TO_D, PORT_INFO, 1, info), UMAD_STATUS_INVALID_ATTR_VALUE);
    CHECK_EQ(LID_OF(D), lid);
}

static struct datagram with_key(int method, uint64_t key, const uint8_t *info) {
    struct datagram made = directed(method, TO_D, PORT_INFO, 1);
    put(made.mad, 24, 8, key);
    memcpy(made.mad + SMP_DATA, info, UMAD_LEN_SMP_DATA);
    return made;
}

/* A violation starts the lease. But one each second raises a trap, and the SM's answer to that has the
 * key, which stops the lease again. So it takes two violations in a row, and then silence. */
static bool is_let_in_after_the_lease(struct agent agent, struct datagram request) {
    int outcome = 0;
    for (int attempt = 0; attempt < 3; attempt++) {
        usleep(attempt == 2 ? 1100 * 1000 : 0);
        post(agent, request, 50, 0);
        outcome = umad_status(take(agent).umad);
    }
    return outcome == 0;
}

CASE(an_m_key_protects_at_three_levels_until_its_lease_ends) {
    uint8_t *info = port_settings(TO_D, 1);
    put(info, 0, 8, 77);
    for (int level = 0; level <= 2; level++) {
        note("level %d", level);
        info[34] = level << 6;
        OK(status(ask_from_a(with_key(UMAD_METHOD_SET, 77, info))));
        expect_timeout(with_key(UMAD_METHOD_SET, 78, info));
        if (level < 2)
            CHECK_EQ(get(smp_get(TO_D, PORT_INFO, 1), 0, 8), level == 0 ? 77 : 0);
        else
            expect_timeout(with_key(UMAD_METHOD_GET, 0, info));
        uint8_t *seen = ask_from_a(with_key(UMAD_METHOD_GET, 77, info)).mad + SMP_DATA;
        CHECK_EQ(get(seen, 44, 2), level < 2 ? 1 : 2);
    }
    put(info, 26, 2, 1);
    OK(status(ask_from_a(with_key(UMAD_METHOD_SET, 77, info))));
    struct agent agent = open_agent(A, UMAD_CLASS_SUBN_DIRECTED_ROUTE, 0);
    AWAIT(is_let_in_after_the_lease(agent, with_key(UMAD_METHOD_GET, 0, info)));
}

CASE(changes_to_a_port_are_events_on_its_adapter_alone) {
    struct ibv_context *context = open_device(LAST), *other = pd_on(C)->context;
    set_link(TO_RIGHT, 1, false);
    expect_port_event(context, IBV_EVENT_PORT_ERR);
    set_link(TO_RIGHT, 1, true);
    expect_port_event(context, IBV_EVENT_CLIENT_REREGISTER);
    expect_port_event(context, IBV_EVENT_PORT_ACTIVE);

    /* A byte of PortInfo, the bits to flip in it, and the event. */
    const int changes[][3] = {{17, 0x40, IBV_EVENT_LID_CHANGE},
                              {19, 0x40, IBV_EVENT_SM_CHANGE},
                              {15, 0x01, IBV_EVENT_GID_CHANGE},
                              {51, 0x80, IBV_EVENT_CLIENT_REREGISTER}};
    for (int i = 0; i < COUNT(changes); i++) {
        uint8_t *info = port_settings(TO_D, 1);
        info[changes[i][0]] ^= changes[i][1];
        OK(smp_set(TO_D, PORT_INFO, 1, info));
        expect_port_event(context, changes[i][2]);
    }
    uint8_t pkeys[UMAD_LEN_SMP_DATA] = {0xff, 0xff, 0x80, 0x33};
    OK(smp_set(TO_D, UMAD_SM_ATTR_PKEY_TABLE, 0, pkeys));
    expect_port_event(context, IBV_EVENT_PKEY_CHANGE);
    CHECK_EQ(ibv_get_pkey_index(context, PORT, htobe16(0x8033)), 1);
    EXPECT_NO_EVENT(context);
    EXPECT_NO_EVENT(other);
}

CASE(a_port_is_a_managers_while_an_agent_takes_smps) {
#define IS_MANAGER (be32toh(port_of(D).capmask) & IBV_PORT_SM)
    CHECK(!IS_MANAGER);
    struct agent manager = open_agent(D, UMAD_CLASS_SUBN_LID_ROUTED, METHOD(GET));
    CHECK(IS_MANAGER);
    OK(umad_close_port(manager.port));
    AWAIT(!IS_MANAGER);
}
