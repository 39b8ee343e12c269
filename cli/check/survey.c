/* What the ranks have, and how they reach each other. */
#include "check/check.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *const components[] = {
    [CHECK_CUDA] = "cuda", [CHECK_NCCL] = "nccl", [CHECK_UCX] = "ucx"};

void check_take_inventory(check *c) {
    check_inventory *own = &c->inventory;
    for (int i = 0; i < CHECK_COMPONENTS; i++) {
        own->found[i] = muster_probe(components[i], own->text[i], sizeof own->text[i]) == MUSTER_OK;
        if (!own->found[i])
            snprintf(own->text[i], sizeof own->text[i], "absent: %s", muster_last_error());
        check_say(c, components[i], "%s", own->text[i]);
    }
}

static bool reaches_by(const check *c, int peer, const char *transport) {
    return peer < c->host.size && !strcmp(muster_group_transport(c->host.state, peer), transport);
}

/* Says "shm to ranks 1-3,6", and returns how many ranks that is. */
static int list_peers(const check *c, const char *transport) {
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
    return count;
}

void check_transports(check *c) {
    static const char cure[] = "install UCX on every machine (Debian's package is libucx0)";
    int neighbours = list_peers(c, "shm");
    list_peers(c, "ucx");
    c->host_connected = list_peers(c, "none") == 0;
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    if (neighbours >= processors)
        check_say(c, "note",
                  "%d ranks share %ld processors, so the times below are longer than "
                  "they need be",
                  neighbours + 1, processors);
    if (c->host_connected)
        return;
    if (c->inventory.found[CHECK_CUDA])
        check_say(c, "note", "only GPU buffers can cross machines; for host buffers, %s", cure);
    else if (c->host.rank == 0)
        check_problem(c, "there is no GPU, and host buffers cannot cross machines", cure);
}

static bool leads_its_machine(const check *c) {
    for (int peer = 0; peer < c->host.rank; peer++) {
        if (reaches_by(c, peer, "shm"))
            return false;
    }
    return true;
}

bench_status check_compare_machines(check *c) {
    check_inventory first = c->inventory;
    bench_call share = {.kind = BENCH_BROADCAST, .out = &first, .count = sizeof first};
    share.dtype = MUSTER_U8;
    BENCH_TRY(bench_muster.call(&c->host, &share));
    for (int i = 0; i < CHECK_COMPONENTS && leads_its_machine(c); i++) {
        if (strncmp(first.text[i], c->inventory.text[i], sizeof first.text[i]) != 0)
            check_say_as_rank(c, components[i], c->inventory.text[i]);
    }
    return BENCH_OK;
}
