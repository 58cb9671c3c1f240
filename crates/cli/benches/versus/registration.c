/*
 * `registration verbs|mlock KIB` prints the microseconds to register and deregister that many KiB
 * of pages that are in use, or to lock and unlock them.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define REPEATS 200

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct ibv_pd *open_domain(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && *devices);
    struct ibv_context *context = ibv_open_device(*devices);
    struct ibv_pd *domain = context ? ibv_alloc_pd(context) : NULL;
    MUST(domain);
    return domain;
}

int main(int argc, char **argv) {
    MUST(argc == 3);
    size_t length = 1024 * strtoul(argv[2], NULL, 10);
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(pages != MAP_FAILED);
    memset(pages, 1, length);
    struct ibv_pd *domain = strcmp(argv[1], "verbs") ? NULL : open_domain();

    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < REPEATS; i++) {
        if (domain) {
            struct ibv_mr *region = ibv_reg_mr(domain, pages, length, IBV_ACCESS_LOCAL_WRITE);
            MUST(region && !ibv_dereg_mr(region));
        } else {
            MUST(!mlock(pages, length) && !munlock(pages, length));
        }
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / REPEATS);
}
