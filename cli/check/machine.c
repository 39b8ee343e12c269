/* What a machine, or the container on it, gives its ranks. Its first rank speaks for it. */
#include "check/check.h"

#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define VERBS_FOLDER "/sys/class/infiniband_verbs/"

/* A communicator of NCCL's that uses the network takes that much of /dev/shm on each rank. */
enum { COMMUNICATOR_SHM_MIB = 33, USUAL_COMMUNICATORS = 8, ENOUGH_LOCKED_MIB = 1024 };

enum { LINE_CAPACITY = 64 };

/* The first line, or nothing. */
static char *read_line(const char *folder, const char *name, char line[LINE_CAPACITY]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE_CAPACITY, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    line[strcspn(line, "\n")] = '\0';
    return line;
}

/* Returns whether any port is active. */
static bool list_ports(FILE *list, const char *device) {
    char pattern[PATH_MAX];
    bool has_active = false;
    glob_t ports = {0};
    snprintf(pattern, sizeof pattern, "/sys/class/infiniband/%s/ports/*", device);
    glob(pattern, 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        const char *port = ports.gl_pathv[i];
        char line[LINE_CAPACITY];
        bool is_active = strstr(read_line(port, "state", line), ": ACTIVE");
        read_line(port, "rate", line);
        line[strcspn(line, "(")] = '\0';
        fprintf(list, ", %s:%s %s%s", device, strrchr(port, '/') + 1, is_active ? line : "",
                is_active ? "up" : "down");
        has_active |= is_active;
    }
    globfree(&ports);
    return has_active;
}

/* A container sees all of the machine's adapters in sysfs, but in /dev only those it was given. */
void check_find_rdma(check *c) {
    char text[CHECK_TEXT_CAPACITY] = "";
    FILE *list = fmemopen(text, sizeof text - 1, "w");
    glob_t adapters = {0};
    glob(VERBS_FOLDER "uverbs*", 0, NULL, &adapters);
    for (size_t i = 0; list && i < adapters.gl_pathc; i++) {
        char device[LINE_CAPACITY];
        char file[PATH_MAX];
        read_line(adapters.gl_pathv[i], "ibdev", device);
        snprintf(file, sizeof file, "/dev/infiniband/%s",
                 adapters.gl_pathv[i] + strlen(VERBS_FOLDER));
        if (access(file, R_OK | W_OK) == 0)
            c->inventory.found[CHECK_RDMA] |= list_ports(list, device);
        else
            fprintf(list, ", %s without access to %s", device, file);
    }
    c->has_rdma_adapter = adapters.gl_pathc > 0;
    globfree(&adapters);
    if (list)
        fclose(list);
    snprintf(c->inventory.text[CHECK_RDMA], CHECK_TEXT_CAPACITY, "%s",
             *text ? text + strlen(", ") : "no adapter");
}

void check_network(check *c) {
    struct rlimit locked = {RLIM_INFINITY, RLIM_INFINITY};
    if (!c->leads_its_machine || c->local_ranks == c->host.size)
        return;
    if (!c->inventory.found[CHECK_UCX])
        check_warn(c,
                   "install UCX 1.13 or later (libucx0 on Debian and Ubuntu), or set "
                   "MUSTER_UCX_LIBRARY to its libucp.so.0",
                   "without UCX, host data crosses machines by plain TCP, which is slower");
    if (c->has_rdma_adapter && !c->inventory.found[CHECK_RDMA])
        check_warn(c,
                   "bring a port up, and give the job its /dev/infiniband/uverbs*: in Docker with "
                   "--device /dev/infiniband, in Kubernetes with an RDMA device plugin",
                   "no RDMA port can be used, so all data goes by TCP: %s",
                   c->inventory.text[CHECK_RDMA]);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    if (c->inventory.found[CHECK_RDMA] && locked.rlim_cur >> 20 < ENOUGH_LOCKED_MIB)
        check_warn(c, "run `ulimit -l unlimited`; in Docker, pass --ulimit memlock=-1",
                   "RDMA pins its buffers, and only %d KiB may be locked",
                   (int)(locked.rlim_cur >> 10));
}

void check_dev_shm(check *c) {
    struct statvfs space = {0};
    if (!c->leads_its_machine)
        return;
    bool is_usable = access("/dev/shm", W_OK) == 0 && statvfs("/dev/shm", &space) == 0;
    unsigned long long free_mib = is_usable ? space.f_bavail * space.f_frsize >> 20 : 0;
    int wanted_mib = COMMUNICATOR_SHM_MIB * USUAL_COMMUNICATORS * c->local_ranks;
    check_say(c, "/dev/shm", "%llu MiB free", free_mib);
    if (free_mib < (unsigned)wanted_mib && c->host.size > 1)
        check_warn(
            c,
            "enlarge it: in Docker with --shm-size, in Kubernetes with an emptyDir of medium "
            "Memory at /dev/shm",
            "/dev/shm has %llu MiB free, and NCCL may want %d: %d MiB for each rank of each "
            "communicator that uses the network",
            free_mib, wanted_mib, COMMUNICATOR_SHM_MIB);
}
