/* What the ranks have, and how they reach each other. */
#include "check/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *const components[] = {
    [CHECK_CUDA] = "cuda", [CHECK_NCCL] = "nccl", [CHECK_UCX] = "ucx", [CHECK_RDMA] = "rdma"};

const char *const check_host_transports[] = {"shm", "ucx", "tcp"};

void check_take_inventory(check *c) {
    check_inventory *own = &c->inventory;
    for (int i = 0; i < CHECK_RDMA; i++) {
        own->found[i] = muster_probe(components[i], own->text[i], sizeof own->text[i]) == MUSTER_OK;
        if (!own->found[i])
            snprintf(own->text[i], sizeof own->text[i], "absent: %s", muster_last_error());
    }
    check_find_rdma(c);
    for (int i = 0; i < CHECK_COMPONENTS; i++)
        check_say(c, components[i], "%s", own->text[i]);
}

static bool reaches_by(const check *c, int peer, const char *transport) {
    return peer < c->host.size && !strcmp(muster_group_transport(c->host.state, peer), transport);
}

/* Says "shm to ranks 1-3,6". */
static void list_peers(const check *c, const char *transport) {
    char list[256] = "";
    int count = 0;
    for (int peer = 0; peer < c->host.size; peer++) {
        if (!reaches_by(c, peer, transport))
            continue;
        int first = peer;
        while (reaches_by(c, peer + 1, transport))
            peer++;
        size_t length = strlen(list);
        if (first == peer)
            snprintf(list + length, sizeof list - length, ",%d", peer);
        else
            snprintf(list + length, sizeof list - length, ",%d-%d", first, peer);
        count += peer - first + 1;
    }
    if (count > 0)
        check_say(c, "transport", "%s from rank 0 to rank%s %s%s", transport, count > 1 ? "s" : "",
                  list + 1, strlen(list) == sizeof list - 1 ? "..." : "");
}

void check_list_transports(const check *c) {
    for (int i = 0; i < CHECK_HOST_TRANSPORTS; i++)
        list_peers(c, check_host_transports[i]);
}

bench_status check_is_anywhere(check *c, bool *fact) {
    double anywhere = *fact;
    BENCH_TRY(bench_maximum(&c->host, &anywhere, 1));
    *fact = anywhere > 0;
    return BENCH_OK;
}

static void count_neighbours(check *c) {
    c->local_ranks = 1;
    c->leads_its_machine = true;
    for (int peer = 0; peer < c->host.size; peer++) {
        if (reaches_by(c, peer, "shm")) {
            c->local_ranks++;
            c->leads_its_machine &= c->host.rank < peer;
        }
    }
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    if (c->local_ranks > processors)
        check_say(c, "note", "%d ranks share %ld processors, which slows them", c->local_ranks,
                  processors);
}

static bench_status share_host_names(check *c) {
    c->host_names = calloc(c->host.size, sizeof *c->host_names);
    if (!c->host_names)
        return bench_error(&c->host, BENCH_FAILED, "out of memory");
    char *own = c->host_names[c->host.rank];
    gethostname(own, CHECK_HOST_CAPACITY - 1);
    return bench_muster_check(&c->host, muster_all_gather(c->host.state, own, c->host_names,
                                                          CHECK_HOST_CAPACITY, MUSTER_U8, NULL));
}

bench_status check_survey_machines(check *c) {
    check_inventory first = c->inventory;
    count_neighbours(c);
    BENCH_TRY(share_host_names(c));
    BENCH_TRY(bench_muster_check(
        &c->host, muster_broadcast(c->host.state, &first, sizeof first, MUSTER_U8, 0, NULL)));
    for (int i = 0; i < CHECK_COMPONENTS && c->leads_its_machine; i++) {
        if (strncmp(first.text[i], c->inventory.text[i], sizeof first.text[i]) != 0)
            check_say_as_rank(c, components[i], c->inventory.text[i]);
    }
    return BENCH_OK;
}
