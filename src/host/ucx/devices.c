#include "host/ucx/devices.h"

#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define RDMA_FOLDER "/sys/class/infiniband/"
#define VERBS_FOLDER "/sys/class/infiniband_verbs/"

/* A container sees all of the machine's devices in sysfs, but in /dev only those it was given. */
static bool may_open(const char *verbs_name, int length) {
    char path[PATH_MAX];
    struct stat file;
    snprintf(path, sizeof path, "/dev/infiniband/%.*s", length, verbs_name);
    return stat(path, &file) == 0 && S_ISCHR(file.st_mode) && access(path, R_OK | W_OK) == 0;
}

/* `name_file` holds the device's name. */
static size_t add_ports_of(mu_text *text, const char *name_file) {
    char device[NAME_MAX + 1] = "";
    char pattern[PATH_MAX];
    glob_t ports;
    int fd = open(name_file, O_RDONLY | O_CLOEXEC);
    bool has_name = fd >= 0 && read(fd, device, sizeof device - 1) > 0;
    if (fd >= 0)
        close(fd);
    device[strcspn(device, "\n")] = '\0';
    snprintf(pattern, sizeof pattern, RDMA_FOLDER "%s/ports/*", device);
    if (!has_name || glob(pattern, 0, NULL, &ports) != 0)
        return 0;
    size_t count = ports.gl_pathc;
    for (size_t i = 0; i < count; i++)
        mu_text_add(text, ",%s:%s", device, strrchr(ports.gl_pathv[i], '/') + 1);
    globfree(&ports);
    return count;
}

size_t mu_text_add_rdma_ports(mu_text *text) {
    glob_t devices;
    if (glob(VERBS_FOLDER "uverbs*/ibdev", 0, NULL, &devices) != 0)
        return 0;
    size_t count = 0;
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *verbs_name = devices.gl_pathv[i] + strlen(VERBS_FOLDER);
        if (may_open(verbs_name, (int)strcspn(verbs_name, "/")))
            count += add_ports_of(text, devices.gl_pathv[i]);
    }
    globfree(&devices);
    return count;
}

bool mu_machine_has_rdma(void) {
    char ports[8];
    mu_text unused = MU_TEXT(ports);
    return mu_text_add_rdma_ports(&unused) > 0;
}

static bool has_address(const struct ifaddrs *interface, const mu_address *address) {
    const mu_address *own = (const mu_address *)(const void *)interface->ifa_addr;
    if (!own || own->any.sa_family != address->any.sa_family)
        return false;
    if (mu_address_is_loopback(address))
        return interface->ifa_flags & IFF_LOOPBACK;
    if (address->any.sa_family == AF_INET6)
        return IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, &address->v6.sin6_addr);
    return own->v4.sin_addr.s_addr == address->v4.sin_addr.s_addr;
}

/* With no such interface the choice is UCX's. */
static void add_defaults(mu_text *list, const mu_address *address) {
    struct ifaddrs *all = NULL;
    const struct ifaddrs *found = getifaddrs(&all) == 0 ? all : NULL;
    while (found && !has_address(found, address))
        found = found->ifa_next;
    /* An alias, such as eth0:1, is no device of its own. */
    const char *name = found ? found->ifa_name : "all";
    mu_text_add(list, "%.*s", (int)strcspn(name, ":"), name);
    if (found && !(found->ifa_flags & IFF_LOOPBACK))
        mu_text_add_rdma_ports(list);
    if (all)
        freeifaddrs(all);
}

static bool names_a_bridge(const char *list) {
    for (const char *name = list; *name; name += strspn(name, ",")) {
        char path[sizeof "/sys/class/net//bridge" + IFNAMSIZ];
        size_t length = strcspn(name, ",");
        snprintf(path, sizeof path, "/sys/class/net/%.*s/bridge", (int)length, name);
        if (length < IFNAMSIZ && access(path, F_OK) == 0)
            return true;
        name += length;
    }
    return false;
}

void mu_devices_choose(mu_devices *devices, const mu_address *address) {
    const char *chosen = getenv("UCX_NET_DEVICES");
    mu_text list = MU_TEXT(devices->list);
    if (chosen)
        mu_text_add(&list, "%s", chosen);
    else
        add_defaults(&list, address);
    /* A list of nothing but interfaces has no port number, and leaves nothing open. */
    bool is_only_interfaces = !strpbrk(devices->list, ":^*?[") && strcmp(devices->list, "all") != 0;
    devices->may_have_rdma = !is_only_interfaces && mu_machine_has_rdma();
    devices->is_ipv6 = !chosen && address->any.sa_family == AF_INET6;
    devices->has_bridge = names_a_bridge(devices->list);
}
