/* Passes a memfd to other processes of the machine, over an abstract Unix socket. Anybody can find
 * the socket, so only a holder of the invitation's secret gets the memory. */
#ifndef MU_HOST_SHM_HANDOUT_H
#define MU_HOST_SHM_HANDOUT_H

#include "control/notes.h"
#include "muster.h"

typedef struct mu_invitation {
    uint64_t socket_id;
    uint8_t secret[MU_SECRET_SIZE];
} mu_invitation;

/* Zeroed and sealed against resizing. `*memory` is to be closed even on error. */
muster_status mu_memfd_create(size_t bytes, int *memory);
/* Makes an invitation, and the socket that it leads to. */
muster_status mu_handout_listen(mu_invitation *invitation, int *listener);
/* Blocks until so many guests have the memory, or `cancel_fd` is readable. */
muster_status mu_handout_serve(int listener, int memory, const mu_invitation *invitation,
                               int guests, int cancel_fd);
/* Returns a connection to the invitation's socket, or -1 with errno set. */
int mu_handout_connect(const mu_invitation *invitation);
/* Returns the memory, or -1 with errno set. */
int mu_handout_ask(const mu_invitation *invitation, int64_t deadline, int cancel_fd);

#endif
