#include "host/shm/segment.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(sizeof(mu_area_head) <= MU_AREA_HEAD_BYTES, "the head fits its pages");
_Static_assert(sizeof(mu_channel) == MU_SEGMENT_PAGE, "byte rings start on a page");

/* With these an area stays under 16 MiB for any number of ranks up to the most. */
#define SLOT_BYTES MU_MIB
#define RINGS_BYTES (8 * MU_MIB)
#define LARGEST_RING (512 * MU_KIB)

/* Anybody on the machine can find the socket, so only a holder of the secret gets the memory. */
typedef struct invitation {
    uint64_t socket_id;
    uint8_t secret[MU_SECRET_SIZE];
} invitation;

typedef struct socket_name {
    char text[48];
} socket_name;

static socket_name name_of(const invitation *invited) {
    socket_name name;
    snprintf(name.text, sizeof name.text, "muster/memory/%" PRIx64, invited->socket_id);
    return name;
}

static muster_status lay_out(mu_segment *segment, const mu_ledger *ledger,
                             const mu_health *health) {
    uint64_t machine = mu_health_peer(health, ledger->rank)->machine;
    segment->ranks = calloc(MU_MIN(ledger->size, MU_MOST_LOCAL_RANKS), sizeof *segment->ranks);
    if (!segment->ranks)
        return mu_out_of_memory();
    for (int rank = 0; rank < ledger->size; rank++) {
        if (mu_health_peer(health, rank)->machine != machine)
            continue;
        if (segment->count == MU_MOST_LOCAL_RANKS)
            return mu_error(MUSTER_ERR_SYSTEM, "a group can have at most %d ranks on one machine",
                            MU_MOST_LOCAL_RANKS);
        segment->ranks[segment->count++] = rank;
    }
    segment->index = mu_segment_index_of(segment, ledger->rank);
    segment->slot_bytes = SLOT_BYTES;
    segment->ring_bytes = LARGEST_RING;
    while (segment->ring_bytes * segment->count > RINGS_BYTES)
        segment->ring_bytes /= 2;
    segment->area_bytes = MU_AREA_HEAD_BYTES + 2 * segment->slot_bytes +
                          segment->count * (sizeof(mu_channel) + segment->ring_bytes);
    segment->bytes = MU_SEGMENT_PAGE + segment->count * segment->area_bytes;
    return MUSTER_OK;
}

int mu_segment_index_of(const mu_segment *segment, int rank) {
    int low = 0;
    int high = segment->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (segment->ranks[middle] < rank)
            low = middle + 1;
        else
            high = middle;
    }
    return low < segment->count && segment->ranks[low] == rank ? low : -1;
}

static muster_status create_memory(size_t bytes, int *memory) {
    *memory = mu_fd_track(memfd_create("muster", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    /* Sealed, so that nobody can cut it short under a mapping and cause SIGBUS. */
    if (*memory < 0 || ftruncate(*memory, (off_t)bytes) ||
        fcntl(*memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create %zu bytes of shared memory", bytes);
    return MUSTER_OK;
}

static muster_status hand_out(int listener, int memory, const invitation *invited, int guests,
                              int cancel_fd) {
    while (guests > 0) {
        uint8_t secret[MU_SECRET_SIZE];
        int guest = -1;
        if (mu_socket_wait(listener, POLLIN, MU_NEVER, cancel_fd))
            guest = mu_socket_accept(listener);
        if (guest < 0 && errno != EAGAIN && errno != ECONNABORTED)
            return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot hand out shared memory");
        if (guest >= 0 &&
            mu_socket_receive(guest, secret, sizeof secret, mu_now() + MU_SECOND, cancel_fd) &&
            mu_secrets_equal(secret, invited->secret, sizeof secret))
            guests -= mu_unix_send_fd(guest, memory);
        mu_fd_close(&guest);
    }
    return MUSTER_OK;
}

static muster_status invite(const mu_segment *segment, mu_health *health, int memory) {
    invitation invited;
    MU_TRY(mu_random_bytes(&invited, sizeof invited));
    int listener = mu_unix_listen(name_of(&invited).text);
    if (listener < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot open a socket for shared memory");
    muster_status status = mu_health_broadcast(health, segment->ranks, segment->count,
                                               MU_KEY_SEGMENT, &invited, sizeof invited);
    if (status == MUSTER_OK)
        status =
            hand_out(listener, memory, &invited, segment->count - 1, mu_health_failure_fd(health));
    mu_fd_close(&listener);
    return status;
}

static int ask_for_memory(const invitation *invited, int cancel_fd) {
    int memory = -1;
    int fd = mu_unix_connect(name_of(invited).text);
    if (fd >= 0 && mu_socket_send(fd, invited->secret, MU_SECRET_SIZE, MU_NEVER, cancel_fd) &&
        mu_socket_wait(fd, POLLIN, MU_NEVER, cancel_fd))
        memory = mu_unix_receive_fd(fd);
    mu_fd_close(&fd);
    return memory;
}

static muster_status fetch(const mu_segment *segment, mu_ledger *ledger, mu_health *health,
                           int *memory) {
    invitation invited;
    int cancel_fd = mu_health_failure_fd(health);
    MU_TRY(mu_health_broadcast(health, segment->ranks, segment->count, MU_KEY_SEGMENT, &invited,
                               sizeof invited));
    /* A host that has hung up was slow or has died, and in that case the group is about to fail. */
    while ((*memory = ask_for_memory(&invited, cancel_fd)) < 0) {
        if (errno != EAGAIN && errno != ECONNREFUSED && errno != ECONNRESET && errno != EPIPE)
            return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot get shared memory from rank %d",
                                  segment->ranks[0]);
        if (mu_socket_wait(cancel_fd, POLLIN, mu_now() + 10 * MU_MS, -1))
            return mu_ledger_report(ledger, NULL);
    }
    return MUSTER_OK;
}

static muster_status map(int memory, size_t bytes, void **mapped) {
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (base == MAP_FAILED)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot map %zu bytes of shared memory", bytes);
    /* A forked child would keep the memory after the job, and a core dump would fault it all in. */
    madvise(base, bytes, MADV_DONTFORK);
    madvise(base, bytes, MADV_DONTDUMP);
    *mapped = base;
    return MUSTER_OK;
}

muster_status mu_segment_share(const mu_segment *segment, mu_ledger *ledger, mu_health *health,
                               size_t bytes, void **base) {
    int memory = -1;
    muster_status status = segment->index == 0 ? create_memory(bytes, &memory)
                                               : fetch(segment, ledger, health, &memory);
    if (status == MUSTER_OK && segment->index == 0 && segment->count > 1)
        status = invite(segment, health, memory);
    if (status == MUSTER_OK)
        status = map(memory, bytes, base);
    mu_fd_close(&memory);
    return status;
}

muster_status mu_segment_join(mu_segment *segment, mu_ledger *ledger, mu_health *health) {
    void *base = NULL;
    MU_TRY(lay_out(segment, ledger, health));
    MU_TRY(mu_segment_share(segment, ledger, health, segment->bytes, &base));
    segment->base = base;
    return MUSTER_OK;
}

void mu_segment_free(mu_segment *segment) {
    if (segment->base)
        munmap(segment->base, segment->bytes);
    free(segment->ranks);
}
