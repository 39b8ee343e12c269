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

static bool leads_its_machine(const check *c) {
    for (int peer = 0; peer < c->host.rank; peer++) {
        if (reaches_by(c, peer, "shm"))
            return false;
    }
    return true;
}

/* A split needs no way for host buffers between the machines, as a reduction would. */
bench_status check_is_anywhere(check *c, bool *fact) {
    muster_group *alike = NULL;
    muster_status status = muster_group_split(c->host.state, *fact, 0, &alike);
    if (status == MUSTER_OK)
        status = muster_group_ready(alike, MUSTER_FOREVER);
    if (status == MUSTER_OK)
        *fact |= muster_group_size(alike) < c->host.size;
    else
        bench_error(&c->host, BENCH_FAILED, "%s", muster_last_error());
    c->host.code = status;
    muster_group_close(alike);
    return status == MUSTER_OK ? BENCH_OK : BENCH_FAILED;
}

static void report_missing_ucx(check *c) {
    if (c->inventory.found[CHECK_CUDA])
        check_say_as_rank(c, "note", "without UCX, only GPU buffers can cross machines");
    else
        check_problem(c, "with neither UCX nor a GPU, no data can cross machines",
                      "install UCX 1.13 or later (libucx0 on Debian and Ubuntu), or set "
                      "MUSTER_UCX_LIBRARY to its libucp.so.0");
}

bench_status check_transports(check *c) {
    int neighbours = list_peers(c, "shm");
    list_peers(c, "ucx");
    /* Ranks connect on first use, so only those that lack UCX know it yet. */
    bool cut_off = list_peers(c, "none") > 0;
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    if (neighbours >= processors)
        check_say(c, "note", "%d ranks share %ld processors, which slows them", neighbours + 1,
                  processors);
    if (cut_off && leads_its_machine(c))
        report_missing_ucx(c);
    BENCH_TRY(check_is_anywhere(c, &cut_off));
    c->host_connected = !cut_off;
    if (cut_off)
        check_say(c, "host", "not tested: a machine has no UCX");
    return BENCH_OK;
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
