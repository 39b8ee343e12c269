#include "health/card.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "health/notes.h"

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

static void read_host_name(mu_card *card) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    for (size_t at = 0; name[at] && at < sizeof card->host - 1; at++)
        card->host[at] = name[at] > ' ' && name[at] <= '~' ? name[at] : '?';
}

muster_status mu_door_open(mu_door *door, mu_address address, const mu_settings *settings) {
    mu_card *card = &door->card;
    memset(door, 0, sizeof *door);
    door->listener = -1;
    MU_TRY(mu_random_bytes(card->secret, sizeof card->secret));
    read_host_name(card);
    card->pid = getpid();
    card->machine = identify_machine(card->host, settings);
    if (settings->host_transport == MU_HOST_TRANSPORT_UCX)
        MU_TRY(mu_random_bytes(&card->machine, sizeof card->machine));
    card->address = address;
    mu_address_set_port(&card->address, 0);
    door->listener = mu_tcp_listen(&card->address);
    if (door->listener < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot listen for control links");
    return MUSTER_OK;
}

void mu_door_close(mu_door *door) {
    mu_fd_close(&door->listener);
}

bool mu_card_is_open(const mu_card *card) {
    int fd = mu_tcp_connect(&card->address, mu_now() + 5 * MU_SECOND, -1);
    bool open = fd >= 0;
    mu_fd_close(&fd);
    return open;
}

bool mu_card_is_held_elsewhere(const void *card_bytes) {
    struct {
        mu_note_header header;
        mu_hello hello;
    } probe = {{sizeof probe.hello, MU_NOTE_HELLO}, {.version = MU_LINK_VERSION, .rank = MU_PROBE}};
    mu_card card;
    int32_t pid = 0;
    int64_t deadline = mu_now() + 200 * MU_MS;
    memcpy(&card, card_bytes, sizeof card);
    if (card.pid == getpid())
        return false;
    memcpy(probe.hello.secret, card.secret, sizeof card.secret);
    int fd = mu_tcp_connect(&card.address, deadline, -1);
    bool held = fd >= 0 && mu_socket_send(fd, &probe, sizeof probe, deadline, -1) &&
                mu_socket_receive(fd, &pid, sizeof pid, deadline, -1) && pid == card.pid;
    mu_fd_close(&fd);
    return held;
}
