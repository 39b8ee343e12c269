#include "host/ucx/context.h"

#include "base/error.h"
#include "base/fork.h"
#include "host/ucx/api.h"
#include "host/ucx/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEGMENT_SIZE "258k" /* 256 KiB and UCX's headers */
/* The minor versions from which these hold. */
enum { SKIPS_BRIDGES = 16, TAKES_PREFIXES = 17 };

/* UCX runs a thread of its own while any context is open, and does nothing about a fork. */
static _Atomic int open_contexts;
static _Atomic unsigned generation_of_contexts;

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

static void configure(void *config, const mu_address *address) {
    const char *transports = getenv("UCX_TLS");
    mu_devices devices;
    mu_devices_choose(&devices, address);
    bool rdma = devices.may_have_rdma && !(transports && strcmp(transports, "tcp") == 0);
    prefer(config, "", "NET_DEVICES", devices.list);
    prefer(config, "", "TLS", rdma ? "^sm,self,cuda,rocm" : "tcp");
    if (devices.has_bridge && is_at_least(SKIPS_BRIDGES))
        prefer(config, "TCP_", "BRIDGE_ENABLE", "y");
    /* Over TCP, UCX's rendezvous only repeats muster's, and its keepalive the control links'. Both
     * start a handshake, and 1.13 can abort the process if an endpoint ends in the middle of it. */
    if (!rdma) {
        prefer(config, "", "RNDV_THRESH", "inf");
        prefer(config, "", "KEEPALIVE_INTERVAL", "inf");
    }
    /* A blocking connect to a machine that is cut off would hold the ledger's lock for minutes. */
    prefer(config, "TCP_", "CONN_NB", "y");
    /* Each segment costs two system calls. UCX refuses to send larger ones than it receives. */
    if (!getenv("UCX_TCP_TX_SEG_SIZE") && !getenv("UCX_TCP_RX_SEG_SIZE")) {
        prefer(config, "TCP_", "TX_SEG_SIZE", SEGMENT_SIZE);
        prefer(config, "TCP_", "RX_SEG_SIZE", SEGMENT_SIZE);
    }
}

muster_status mu_ucx_context_open(const mu_settings *settings, const mu_address *address,
                                  void **context) {
    mu_ucp_params params = {MU_UCP_FEATURES, MU_UCP_FEATURE_TAG | MU_UCP_FEATURE_WAKEUP};
    void *config = NULL;
    if (open_contexts > 0 && generation_of_contexts != mu_fork_generation())
        return mu_error(MUSTER_ERR_SYSTEM,
                        "UCX cannot run in a process that was forked while a group used it; fork "
                        "before opening groups that span machines, or exec afterwards");
    MU_TRY(mu_ucp_load(settings));
    MU_TRY(mu_ucp_check(mu_ucp.ucp_config_read(NULL, NULL, &config), "read its settings"));
    configure(config, address);
    mu_ucs_status status =
        mu_ucp.ucp_init_version(MU_UCP_MAJOR, MU_UCP_MINOR, &params, config, context);
    mu_ucp.ucp_config_release(config);
    generation_of_contexts = mu_fork_generation();
    open_contexts += status == MU_UCS_OK;
    return mu_ucp_check(status, "start (see UCX_NET_DEVICES and UCX_TLS, if they are set)");
}

void mu_ucx_context_close(void *context) {
    mu_ucp.ucp_cleanup(context);
    open_contexts--;
}

muster_status mu_ucx_probe(const mu_settings *settings, mu_text *found) {
    char storage[MU_DEVICES_CAPACITY];
    mu_text ports = MU_TEXT(storage);
    mu_address loopback = mu_address_loopback();
    void *context = NULL;
    MU_TRY(mu_ucx_context_open(settings, &loopback, &context));
    mu_ucx_context_close(context);
    mu_text_add(found, "UCX %s, ", mu_ucp.ucp_get_version_string());
    if (mu_text_add_rdma_ports(&ports) > 0)
        mu_text_add(found, "with TCP and the RDMA ports %s", storage + 1);
    else
        mu_text_add(found, "with TCP and no RDMA port");
    return MUSTER_OK;
}
