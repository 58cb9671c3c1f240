/*
 * A test of a client and a server: the server answers each number with the next one.
 *
 *   cc -o echo echo.c -lrdmacm -libverbs -pthread
 *
 * librdmacm finds the route, so it runs on InfiniBand and on RoCE alike. docs/ci.md uses it.
 */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define ROUNDS 10
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(2)))

enum { INCOMING, OUTGOING };

static struct rdma_cm_id *endpoint(int flags) {
    struct rdma_addrinfo *address, hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr setup = {.cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    MUST(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &address) == 0);
    MUST(rdma_create_ep(&id, address, NULL, &setup) == 0);
    rdma_freeaddrinfo(address);
    return id;
}

static void await(int (*next)(struct rdma_cm_id *, struct ibv_wc *), struct rdma_cm_id *id) {
    struct ibv_wc completion;
    MUST(next(id, &completion) == 1);
    if (completion.status != IBV_WC_SUCCESS) {
        printf("failed: %s\n", ibv_wc_status_str(completion.status));
        exit(1);
    }
}

static void expect_number(struct rdma_cm_id *id, struct ibv_mr *mr) {
    MUST(rdma_post_recv(id, NULL, (int *)mr->addr + INCOMING, sizeof(int), mr) == 0);
}

static void send_number(struct rdma_cm_id *id, struct ibv_mr *mr, int number) {
    int *outgoing = (int *)mr->addr + OUTGOING;
    *outgoing = number;
    MUST(rdma_post_send(id, NULL, outgoing, sizeof number, mr, 0) == 0);
    await(rdma_get_send_comp, id);
}

static void *serve(void *listener) {
    static int numbers[2];
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    MUST(rdma_get_request(listener, &id) == 0);
    MUST(mr = rdma_reg_msgs(id, numbers, sizeof numbers));
    expect_number(id, mr);
    MUST(rdma_accept(id, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        await(rdma_get_recv_comp, id);
        int answer = numbers[INCOMING] + 1;
        /* The answer lets the client send again, so the next receive is posted first. */
        expect_number(id, mr);
        send_number(id, mr, answer);
    }
    return NULL;
}

int main(void) {
    static int numbers[2];
    struct rdma_cm_id *listener = endpoint(RAI_PASSIVE), *id = endpoint(0);
    struct ibv_mr *mr;
    pthread_t server;
    MUST(rdma_listen(listener, 1) == 0 && pthread_create(&server, NULL, serve, listener) == 0);
    MUST(mr = rdma_reg_msgs(id, numbers, sizeof numbers));
    MUST(rdma_connect(id, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        expect_number(id, mr);
        send_number(id, mr, round);
        await(rdma_get_recv_comp, id);
        if (numbers[INCOMING] != round + 1) {
            printf("failed: the answer to %d is %d\n", round, numbers[INCOMING]);
            return 1;
        }
    }
    pthread_join(server, NULL);
    printf("all %d answers are right\n", ROUNDS);
}
