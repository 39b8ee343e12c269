#include "host/shm/segment.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(sizeof(mu_area_head) <= MU_AREA_HEAD_BYTES, "the head fits its pages");
_Static_assert(sizeof(mu_channel) == MU_SEGMENT_PAGE, "byte rings start on a page");

/* With these an area stays under 16 MiB for any number of ranks up to the most. */
#define SLOT_BYTES MU_MIB
#define RINGS_BYTES (8 * MU_MIB)
#define LARGEST_RING (512 * MU_KIB)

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
                          segment->count * mu_segment_channel_bytes(segment);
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

static muster_status invite(const mu_segment *segment, mu_health *health, int memory) {
    mu_invitation invited;
    int listener = -1;
    MU_TRY(mu_handout_listen(&invited, &listener));
    muster_status status = mu_health_broadcast(health, segment->ranks, segment->count,
                                               MU_KEY_SEGMENT, &invited, sizeof invited);
    if (status == MUSTER_OK)
        status = mu_handout_serve(listener, memory, &invited, segment->count - 1,
                                  mu_health_failure_fd(health));
    mu_fd_close(&listener);
    return status;
}

static muster_status fetch(const mu_segment *segment, mu_ledger *ledger, mu_health *health,
                           int *memory) {
    mu_invitation invited;
    int cancel_fd = mu_health_failure_fd(health);
    MU_TRY(mu_health_broadcast(health, segment->ranks, segment->count, MU_KEY_SEGMENT, &invited,
                               sizeof invited));
    /* A host that has hung up was slow or has died, and in that case the group is about to fail. */
    while ((*memory = mu_handout_ask(&invited, MU_NEVER, cancel_fd)) < 0) {
        if (errno != EAGAIN && errno != ECONNREFUSED && errno != ECONNRESET && errno != EPIPE)
            return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot get shared memory from rank %d",
                                  mu_ledger_job_rank(ledger, segment->ranks[0]));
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
    muster_status status = segment->index == 0 ? mu_memfd_create(bytes, &memory)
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
