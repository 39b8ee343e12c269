#include "network/namespaces.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/if_link.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_MACHINES = 8, NETWORKS = 3 };

static int switches = -1;
static int machines[MOST_MACHINES];

/* Runs lines of ip(8) commands in a namespace. */
__attribute__((format(printf, 2, 3))) static bool ip(int where, const char *format, ...) {
    int script[2], status = 0;
    va_list arguments;
    CHECK(pipe2(script, O_CLOEXEC) == 0);
    va_start(arguments, format);
    vdprintf(script[1], format, arguments);
    va_end(arguments);
    close(script[1]);
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) {
        if (setns(where, CLONE_NEWNET) == 0 && dup2(script[0], STDIN_FILENO) >= 0) {
            execlp("ip", "ip", "-batch", "-", NULL);
            execl("/sbin/ip", "ip", "-batch", "-", NULL);
        }
        _exit(EXIT_FAILURE);
    }
    close(script[0]);
    return waitpid(pid, &status, 0) == pid && status == 0;
}

/* Moves this process there. The descriptor is inherited by ip(8). */
static int create_namespace(void) {
    return unshare(CLONE_NEWNET) == 0 ? open("/proc/self/ns/net", O_RDONLY) : -1;
}

static bool unshare_mounts(void) {
    return unshare(CLONE_NEWNS) == 0 && mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0;
}

void namespaces_own_mounts(void) {
    if (!unshare_mounts())
        test_skip("mount namespaces are not permitted here");
}

/* UCX looks its devices up in sysfs, which shows those of the namespace that mounted it. */
static bool mount_own_sysfs(void) {
    return unshare_mounts() && mount("sysfs", "/sys", "sysfs", MS_RDONLY, NULL) == 0;
}

static bool plug_in(int index) {
    bool done = true;
    for (int network = 0; network < NETWORKS && done; network++)
        done = ip(switches,
                  "link add port%d-%d type veth peer name eth%d netns /proc/self/fd/%d\n"
                  "link set port%d-%d master switch%d up\n",
                  index, network, network, machines[index], index, network, network);
    return done && ip(machines[index],
                      "address add 192.0.2.%d/24 dev eth0\n"
                      "address add 198.51.100.%d/24 dev eth1\n"
                      "address add 2001:db8::%d/64 dev eth2 nodad\n"
                      "link set lo up\nlink set eth0 up\nlink set eth1 up\nlink set eth2 up\n",
                      index + 1, index + 1, index + 1);
}

void namespaces_create(char last) {
    switches = create_namespace();
    if (switches < 0 || !mount_own_sysfs())
        test_skip("network and mount namespaces are not permitted here");
    bool done = ip(switches, "link set lo up\n");
    for (int network = 0; network < NETWORKS && done; network++)
        done = ip(switches, "link add switch%d up type bridge\n", network);
    for (int index = 0; index <= last - 'a' && done; index++) {
        machines[index] = create_namespace();
        done = machines[index] >= 0 && plug_in(index);
    }
    if (!done)
        test_skip("ip(8), bridges, veth devices or IPv6 are not available here");
}

void namespaces_enter(char machine) {
    CHECK(setns(machines[machine - 'a'], CLONE_NEWNET) == 0);
    CHECK(mount_own_sysfs());
}

void namespaces_bridge(char machine) {
    CHECK(ip(machines[machine - 'a'],
             "address flush dev eth1\nlink add br0 up type bridge\nlink set eth1 master br0\n"
             "address add 198.51.100.%d/24 dev br0\n",
             machine - 'a' + 1));
}

void namespaces_add_useless_ipv4(char machine) {
    CHECK(ip(machines[machine - 'a'], "address add 203.0.113.1/32 dev eth2\n"));
}

void namespaces_cut(char machine) {
    CHECK(ip(switches, "link set port%d-0 nomaster\n", machine - 'a'));
}

void namespaces_heal(char machine) {
    CHECK(ip(switches, "link set port%d-0 master switch0\n", machine - 'a'));
}

uint64_t namespaces_bytes_sent(const char *interface) {
    struct ifaddrs *all = NULL;
    uint64_t bytes = 0;
    CHECK(getifaddrs(&all) == 0);
    for (const struct ifaddrs *next = all; next; next = next->ifa_next) {
        if (!strcmp(next->ifa_name, interface) && next->ifa_addr &&
            next->ifa_addr->sa_family == AF_PACKET)
            bytes = ((const struct rtnl_link_stats *)next->ifa_data)->tx_bytes;
    }
    freeifaddrs(all);
    return bytes;
}

/* /dev is replaced whole, since a folder made in the real one would outlast the test. */
static const char rdma_script[] =
    "set -e; mount -t tmpfs none /sys/class; cd /sys/class\n"
    "mkdir -p dev/infiniband dev/shm; touch dev/null; mount --bind /dev/null dev/null\n"
    "mount --rbind dev /dev\n"
    "for n in 0 1; do\n"
    "  port=infiniband/mlx5_$n/ports/1; mkdir -p $port infiniband_verbs/uverbs$n\n"
    "  echo mlx5_$n > infiniband_verbs/uverbs$n/ibdev; echo '400 Gb/sec (4X NDR)' > $port/rate\n"
    "  if [ $n = 0 ]; then echo '1: DOWN'; else echo '4: ACTIVE'; fi > $port/state\n"
    "done";

void namespaces_pretend_rdma(void) {
    namespaces_own_mounts();
    CHECK_EQ(system(rdma_script), 0);
}

void namespaces_grant_rdma(int adapter) {
    char path[64];
    snprintf(path, sizeof path, "/dev/infiniband/uverbs%d", adapter);
    CHECK(symlink("/dev/null", path) == 0);
}
