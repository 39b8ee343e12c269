#include "host/shm/handout.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "base/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct socket_name {
    char text[48];
} socket_name;

static socket_name name_of(const mu_invitation *invitation) {
    socket_name name;
    snprintf(name.text, sizeof name.text, "muster/memory/%" PRIx64, invitation->socket_id);
    return name;
}

muster_status mu_memfd_create(size_t bytes, int *memory) {
    *memory = mu_fd_track(memfd_create("muster", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    /* Sealed, so that nobody can cut it short under a mapping and cause SIGBUS. */
    if (*memory < 0 || ftruncate(*memory, (off_t)bytes) ||
        fcntl(*memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create %zu bytes of shared memory", bytes);
    return MUSTER_OK;
}

muster_status mu_handout_listen(mu_invitation *invitation, int *listener) {
    MU_TRY(mu_random_bytes(invitation, sizeof *invitation));
    *listener = mu_unix_listen(name_of(invitation).text);
    if (*listener < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot open a socket for shared memory");
    return MUSTER_OK;
}

muster_status mu_handout_serve(int listener, int memory, const mu_invitation *invitation,
                               int guests, int cancel_fd) {
    while (guests > 0) {
        uint8_t secret[MU_SECRET_SIZE];
        int guest = -1;
        if (mu_socket_wait(listener, POLLIN, MU_NEVER, cancel_fd))
            guest = mu_socket_accept(listener);
        if (guest < 0 && errno != EAGAIN && errno != ECONNABORTED)
            return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot hand out shared memory");
        if (guest >= 0 &&
            mu_socket_receive(guest, secret, sizeof secret, mu_now() + MU_SECOND, cancel_fd) &&
            mu_secrets_equal(secret, invitation->secret, sizeof secret))
            guests -= mu_unix_send_fd(guest, memory);
        mu_fd_close(&guest);
    }
    return MUSTER_OK;
}

int mu_handout_connect(const mu_invitation *invitation) {
    return mu_unix_connect(name_of(invitation).text);
}

int mu_handout_ask(const mu_invitation *invitation, int64_t deadline, int cancel_fd) {
    int memory = -1;
    int fd = mu_handout_connect(invitation);
    if (fd >= 0 && mu_socket_send(fd, invitation->secret, MU_SECRET_SIZE, deadline, cancel_fd) &&
        mu_socket_wait(fd, POLLIN, deadline, cancel_fd))
        memory = mu_unix_receive_fd(fd);
    mu_fd_close(&fd);
    return memory;
}
