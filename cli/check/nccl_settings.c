/* Variables of NCCL's that make a job hang, fail, or crawl. */
#include "check/check.h"

#include <stdlib.h>
#include <string.h>

typedef bool value_test(const check *c, const char *value);

static bool is_anything(const check *c, const char *value) {
    (void)c, (void)value;
    return true;
}

static bool is_one(const check *c, const char *value) {
    (void)c;
    return strtol(value, NULL, 0) == 1;
}

static bool is_zero(const check *c, const char *value) {
    (void)c;
    char *end = NULL;
    return strtol(value, &end, 0) == 0 && end != value;
}

static bool is_many(const check *c, const char *value) {
    (void)c;
    return strtol(value, NULL, 0) > 4;
}

static bool wastes_rdma(const check *c, const char *value) {
    return is_one(c, value) && c->inventory.found[CHECK_RDMA] && c->local_ranks < c->host.size;
}

static bool forces_ll128(const check *c, const char *value) {
    (void)c;
    return strcasestr(value, "LL128") && !strchr(value, '^');
}

#define WIDE "widens every communicator, so that many of them can use up the GPU's memory and SMs"

static const struct {
    const char *variable;
    value_test *is_unsafe;
    const char *effect;
} hazards[] = {
    {"NCCL_COMM_BLOCKING", is_anything,
     "overrides muster's mode, and with it the deadline on making a communicator"},
    {"NCCL_COMM_ID", is_anything, "gives all communicators one address to meet at"},
    {"NCCL_COMM_SPLIT_SHARE_RESOURCES", is_one,
     "ties a child's abort to its parent's, so muster must make each child afresh"},
    {"NCCL_LAUNCH_ORDER_IMPLICIT", is_one, "forbids launches from several threads at once"},
    {"NCCL_GRAPH_MIXING_SUPPORT", is_zero,
     "forbids calls on a group while one of its graphs may still run"},
    {"NCCL_NVLS_ENABLE", is_one, "fails the job wherever multicast cannot be had"},
    {"NCCL_PROTO", forces_ll128, "corrupts data on hardware that cannot run LL128"},
    {"NCCL_MIN_NCHANNELS", is_many, WIDE},
    {"NCCL_MIN_P2P_NCHANNELS", is_many, WIDE},
    {"NCCL_MIN_CTAS", is_many, WIDE},
    {"NCCL_P2P_DISABLE", is_one, "leaves NVLink unused"},
    {"NCCL_IB_DISABLE", wastes_rdma, "leaves this machine's RDMA ports unused"},
    {"CUDA_LAUNCH_BLOCKING", is_one, "makes a launch wait for the peers, which can deadlock"},
};

/* Ranks that differ in these may choose different algorithms for one collective. */
static const char *const shared_settings[] = {
    "NCCL_ALGO",        "NCCL_PROTO",         "NCCL_BUFFSIZE",
    "NCCL_NVLS_ENABLE", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",    "NCCL_MAX_CTAS",      "NCCL_RUNTIME_CONNECT"};
enum { SHARED_SETTINGS = sizeof shared_settings / sizeof *shared_settings, LONGEST_VALUE = 127 };

void check_nccl_settings_are_safe(check *c) {
    for (size_t i = 0; c->leads_its_machine && i < sizeof hazards / sizeof *hazards; i++) {
        const char *value = getenv(hazards[i].variable);
        if (value && *value && hazards[i].is_unsafe(c, value))
            check_warn(c, "unset it, also in /etc/nccl.conf and ~/.nccl.conf", "%s=%.*s %s",
                       hazards[i].variable, LONGEST_VALUE, value, hazards[i].effect);
    }
}

bench_status check_nccl_settings_agree(check *c) {
    char own[SHARED_SETTINGS][LONGEST_VALUE + 1] = {{0}};
    char first[SHARED_SETTINGS][LONGEST_VALUE + 1];
    for (int i = 0; i < SHARED_SETTINGS; i++) {
        const char *value = getenv(shared_settings[i]);
        snprintf(own[i], sizeof own[i], "%s", value && *value ? value : "unset");
    }
    memcpy(first, own, sizeof first);
    BENCH_TRY(bench_muster_check(
        &c->host, muster_broadcast(c->host.state, first, sizeof first, MUSTER_U8, 0, NULL)));
    for (int i = 0; i < SHARED_SETTINGS; i++) {
        if (strcmp(own[i], first[i]) != 0)
            check_warn(c, "set it alike on all ranks, or collectives may hang",
                       "%s is %s, but on rank 0 it is %s", shared_settings[i], own[i], first[i]);
    }
    return BENCH_OK;
}
