#include "host/ucx/context.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/list.h"
#include "base/lock.h"
#include "host/ucx/api.h"
#include "host/ucx/devices.h"
#include "host/ucx/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEGMENT_SIZE "258k" /* 256 KiB and UCX's headers */
/* The minor versions from which these hold. */
enum { SKIPS_BRIDGES = 16, TAKES_PREFIXES = 17 };

struct mu_ucx_context {
    mu_list link;
    void *handle;
    int workers;
    char devices[MU_DEVICES_CAPACITY];
};

/* It is held from a check for room until the room is taken, so that no two groups count on the
 * same. */
static mu_lock lock = {.level = MU_LOCK_OUTER};
static mu_list contexts = {&contexts, &contexts};

/* UCX runs a thread of its own while any context is open, and does nothing about a fork. Users are
 * workers, and calls that hold the lock or wait for it. */
static _Atomic int users;
static _Atomic unsigned generation_of_users;

static muster_status add_user(void) {
    mu_lock_assert_may_block();
    if (users > 0 && generation_of_users != mu_fork_generation())
        return mu_error(MUSTER_ERR_SYSTEM,
                        "UCX cannot run in a process that was forked while a group used it; fork "
                        "before opening groups that span machines, or exec afterwards");
    generation_of_users = mu_fork_generation();
    users++;
    return MUSTER_OK;
}

static bool is_at_least(unsigned wanted_minor) {
    unsigned major = 0, minor = 0, patch = 0;
    mu_ucp.ucp_get_version(&major, &minor, &patch);
    return minor >= wanted_minor;
}

/* UCX warns of a name that it does not know, on stdout if the program has loaded it. */
static void prefer(void *config, const char *prefix, const char *name, const char *value) {
    char variable[64];
    snprintf(variable, sizeof variable, "UCX_%s%s", prefix, name);
    if (!getenv(variable))
        mu_ucp.ucp_config_modify(
            config, is_at_least(TAKES_PREFIXES) ? variable + strlen("UCX_") : name, value);
}

static void configure(void *config, const mu_devices *devices) {
    const char *transports = getenv("UCX_TLS");
    bool rdma = devices->may_have_rdma && !(transports && strcmp(transports, "tcp") == 0);
    prefer(config, "", "NET_DEVICES", devices->list);
    prefer(config, "", "TLS", rdma ? "^sm,self,cuda,rocm" : "tcp");
    if (devices->has_bridge && is_at_least(SKIPS_BRIDGES))
        prefer(config, "TCP_", "BRIDGE_ENABLE", "y");
    /* Over TCP, UCX's rendezvous only repeats muster's, and its keepalive the control links'. Both
     * start a handshake, and 1.13 can abort the process if an endpoint ends in the middle of it. */
    if (!rdma) {
        prefer(config, "", "RNDV_THRESH", "inf");
        prefer(config, "", "KEEPALIVE_INTERVAL", "inf");
    }
    /* Beside IPv6, an interface may have an IPv4 address that leads nowhere. */
    if (devices->is_ipv6)
        prefer(config, "TCP_", "AF_PRIO", "inet6,inet");
    /* A blocking connect to a machine that is cut off would hold the ledger's lock for minutes. */
    prefer(config, "TCP_", "CONN_NB", "y");
    /* Each segment costs two system calls. UCX refuses to send larger ones than it receives. */
    if (!getenv("UCX_TCP_TX_SEG_SIZE") && !getenv("UCX_TCP_RX_SEG_SIZE")) {
        prefer(config, "TCP_", "TX_SEG_SIZE", SEGMENT_SIZE);
        prefer(config, "TCP_", "RX_SEG_SIZE", SEGMENT_SIZE);
    }
}

/* ---- With the lock ---- */

static muster_status start(const mu_settings *settings, const mu_devices *devices, void **handle) {
    mu_ucp_params params = {.field_mask = MU_UCP_FEATURES | MU_UCP_WORKERS_SHARED,
                            .features = MU_UCP_FEATURE_TAG | MU_UCP_FEATURE_WAKEUP,
                            .mt_workers_shared = true};
    void *config = NULL;
    MU_TRY(mu_ucx_check_room_for_context());
    MU_TRY(mu_ucp_load(settings));
    MU_TRY(mu_ucp_check(mu_ucp.ucp_config_read(NULL, NULL, &config), "read its settings"));
    configure(config, devices);
    mu_ucs_status status =
        mu_ucp.ucp_init_version(MU_UCP_MAJOR, MU_UCP_MINOR, &params, config, handle);
    mu_ucp.ucp_config_release(config);
    return mu_ucp_check(status, "start (see UCX_NET_DEVICES and UCX_TLS, if they are set)");
}

static muster_status find_or_start(const mu_settings *settings, const mu_address *address,
                                   mu_ucx_context **context) {
    mu_devices devices;
    mu_devices_choose(&devices, address);
    MU_LIST_EACH(node, &contexts) {
        *context = MU_CONTAINER(node, mu_ucx_context, link);
        if (strcmp((*context)->devices, devices.list) == 0)
            return MUSTER_OK;
    }
    mu_ucx_context *added = calloc(1, sizeof *added);
    muster_status status = added ? start(settings, &devices, &added->handle) : mu_out_of_memory();
    if (status != MUSTER_OK) {
        free(added);
        return status;
    }
    snprintf(added->devices, sizeof added->devices, "%s", devices.list);
    mu_list_append(&contexts, &added->link);
    *context = added;
    return MUSTER_OK;
}

static void close_if_unused(mu_ucx_context *context) {
    if (context->workers > 0)
        return;
    mu_list_remove(&context->link);
    mu_ucp.ucp_cleanup(context->handle);
    free(context);
}

static muster_status add_worker(mu_ucx_context *context, void **worker) {
    mu_ucp_worker_params params = {MU_UCP_WORKER_THREAD_MODE, MU_UCS_THREAD_SERIALIZED};
    void *created = NULL;
    MU_TRY(mu_ucx_check_room_for_worker());
    MU_TRY(mu_ucp_check(mu_ucp.ucp_worker_create(context->handle, &params, &created),
                        "create a worker"));
    context->workers++;
    *worker = created;
    return MUSTER_OK;
}

/* ---- Without it ---- */

muster_status mu_ucx_load(const mu_settings *settings) {
    MU_TRY(add_user());
    mu_lock_take(&lock);
    muster_status status = mu_ucp_load(settings);
    mu_lock_drop(&lock);
    users--;
    return status;
}

muster_status mu_ucx_worker_create(const mu_settings *settings, const mu_address *address,
                                   mu_ucx_context **context, void **worker) {
    MU_TRY(add_user());
    mu_lock_take(&lock);
    muster_status status = find_or_start(settings, address, context);
    if (status == MUSTER_OK) {
        status = add_worker(*context, worker);
        if (status != MUSTER_OK)
            close_if_unused(*context);
    }
    mu_lock_drop(&lock);
    users -= status != MUSTER_OK;
    return status;
}

void mu_ucx_worker_destroy(mu_ucx_context *context, void *worker) {
    mu_ucp.ucp_worker_destroy(worker);
    mu_lock_take(&lock);
    context->workers--;
    close_if_unused(context);
    mu_lock_drop(&lock);
    users--;
}

muster_status mu_ucx_probe(const mu_settings *settings, mu_text *found) {
    char storage[MU_DEVICES_CAPACITY];
    mu_text ports = MU_TEXT(storage);
    mu_address loopback = mu_address_loopback();
    mu_ucx_context *context = NULL;
    void *worker = NULL;
    MU_TRY(mu_ucx_worker_create(settings, &loopback, &context, &worker));
    mu_ucx_worker_destroy(context, worker);
    mu_text_add(found, "UCX %s, ", mu_ucp.ucp_get_version_string());
    if (mu_text_add_rdma_ports(&ports) > 0)
        mu_text_add(found, "with TCP and the RDMA ports %s", storage + 1);
    else
        mu_text_add(found, "with TCP and no RDMA port");
    return MUSTER_OK;
}
