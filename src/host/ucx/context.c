#include "host/ucx/context.h"

#include "base/error.h"
#include "host/ucx/api.h"
#include "host/ucx/guest.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEGMENT_SIZE "258k" /* 256 KiB and UCX's headers */
enum { DEVICES_CAPACITY = 2048 };

static bool has_address(const struct ifaddrs *interface, const mu_address *address) {
    const mu_address *own = (const mu_address *)(const void *)interface->ifa_addr;
    if (!own || own->any.sa_family != address->any.sa_family)
        return false;
    if (address->any.sa_family == AF_INET6)
        return IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, &address->v6.sin6_addr);
    if (ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET)
        return interface->ifa_flags & IFF_LOOPBACK;
    return own->v4.sin_addr.s_addr == address->v4.sin_addr.s_addr;
}

/* Returns whether RDMA may be among the devices. With no such interface the choice is UCX's. */
static bool list_devices(mu_text *devices, const mu_address *address) {
    struct ifaddrs *all = NULL;
    const struct ifaddrs *found = getifaddrs(&all) == 0 ? all : NULL;
    while (found && !has_address(found, address))
        found = found->ifa_next;
    /* An alias, such as eth0:1, is no device of its own. */
    const char *name = found ? found->ifa_name : "all";
    mu_text_add(devices, "%.*s", (int)strcspn(name, ":"), name);
    bool rdma =
        !found || (!(found->ifa_flags & IFF_LOOPBACK) && mu_text_add_rdma_ports(devices) > 0);
    if (all)
        freeifaddrs(all);
    return rdma;
}

/* A release that lacks the setting refuses or ignores it, and does well enough without. */
static void prefer(void *config, const char *prefix, const char *name, const char *value) {
    char variable[64];
    snprintf(variable, sizeof variable, "UCX_%s%s", prefix, name);
    if (getenv(variable))
        return;
    mu_ucp.ucp_config_modify(config, variable + strlen("UCX_"), value);
    /* Older releases know a transport's settings only without its prefix. */
    if (*prefix)
        mu_ucp.ucp_config_modify(config, name, value);
}

static void configure(void *config, const mu_address *address) {
    char storage[DEVICES_CAPACITY];
    mu_text devices = MU_TEXT(storage);
    bool rdma = list_devices(&devices, address);
    if (getenv("UCX_NET_DEVICES"))
        rdma = mu_text_add_rdma_ports(&devices) > 0;
    prefer(config, "", "NET_DEVICES", storage);
    prefer(config, "", "TLS", rdma ? "^sm,self,cuda,rocm" : "tcp");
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
    MU_TRY(mu_ucp_load(settings));
    MU_TRY(mu_ucp_check(mu_ucp.ucp_config_read(NULL, NULL, &config), "read its settings"));
    configure(config, address);
    mu_ucs_status status =
        mu_ucp.ucp_init_version(MU_UCP_MAJOR, MU_UCP_MINOR, &params, config, context);
    mu_ucp.ucp_config_release(config);
    return mu_ucp_check(status, "start (see UCX_NET_DEVICES and UCX_TLS, if they are set)");
}

muster_status mu_ucx_probe(const mu_settings *settings, mu_text *found) {
    char storage[DEVICES_CAPACITY];
    mu_text ports = MU_TEXT(storage);
    mu_address loopback = mu_address_loopback();
    void *context = NULL;
    MU_TRY(mu_ucx_context_open(settings, &loopback, &context));
    mu_ucp.ucp_cleanup(context);
    mu_text_add(found, "UCX %s, ", mu_ucp.ucp_get_version_string());
    if (mu_text_add_rdma_ports(&ports) > 0)
        mu_text_add(found, "with TCP and the RDMA ports %s", storage + 1);
    else
        mu_text_add(found, "with TCP and no RDMA port");
    return MUSTER_OK;
}
