#include "health/identity.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "base/socket.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Shared memory is handed over an abstract socket, so a "machine" is one boot of one kernel, and
 * one network namespace in it. */
static uint64_t identify_machine(const char *host, const mu_settings *settings) {
    char boot_id[64] = "";
    struct stat network = {0};
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    bool has_boot_id = fd >= 0 && read(fd, boot_id, sizeof boot_id - 1) > 0;
    mu_fd_close(&fd);
    stat("/proc/thread-self/ns/net", &network);
    const char *kernel = has_boot_id ? boot_id : host;
    uint64_t machine = mu_hash_bytes(network.st_ino, kernel, strlen(kernel));
    return mu_hash_bytes(machine, settings->host_id, strlen(settings->host_id));
}

static void read_host_name(mu_peer_info *info) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    for (size_t at = 0; name[at] && at < sizeof info->host - 1; at++)
        info->host[at] = name[at] > ' ' && name[at] <= '~' ? name[at] : '?';
}

muster_status mu_identify(mu_peer_info *info, const mu_settings *settings) {
    read_host_name(info);
    info->pid = getpid();
    info->machine = identify_machine(info->host, settings);
    if (settings->host_transport == MU_HOST_TRANSPORT_UCX)
        return mu_random_bytes(&info->machine, sizeof info->machine);
    return MUSTER_OK;
}

bool mu_peer_is_listening(const mu_peer_info *info) {
    int fd = mu_tcp_connect(&info->address, mu_now() + 5 * MU_SECOND, -1);
    bool listens = fd >= 0;
    mu_fd_close(&fd);
    return listens;
}

bool mu_peer_is_open_elsewhere(const void *info) {
    struct {
        mu_note_header header;
        mu_hello hello;
    } probe = {{.length = sizeof probe.hello, .type = MU_NOTE_HELLO},
               {.version = MU_PROTOCOL_VERSION, .kind = MU_HELLO_PROBE}};
    mu_peer_info other;
    int32_t pid = 0;
    int64_t deadline = mu_now() + 200 * MU_MS;
    memcpy(&other, info, sizeof other);
    if (other.pid == getpid())
        return false;
    probe.header.route.to_endpoint = other.endpoint;
    memcpy(probe.hello.secret, other.secret, sizeof other.secret);
    int fd = mu_tcp_connect(&other.address, deadline, -1);
    bool open = fd >= 0 && mu_socket_send(fd, &probe, sizeof probe, deadline, -1) &&
                mu_socket_receive(fd, &pid, sizeof pid, deadline, -1) && pid == other.pid;
    mu_fd_close(&fd);
    return open;
}
