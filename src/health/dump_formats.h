/* A copy of the flight recorder, and the two forms that it is written in. */
#ifndef MU_HEALTH_DUMP_FORMATS_H
#define MU_HEALTH_DUMP_FORMATS_H

#include "base/buffer.h"
#include "op/ledger.h"

typedef struct mu_snapshot {
    const char *name;
    const mu_naming *naming;
    const char *host;
    uint64_t id;
    int rank;
    int size;
    int64_t taken_ns;
    int64_t wall_offset_ns;    /* turns the recorder's times into times since 1970 */
    const mu_verdict *verdict; /* NULL while the group is whole */
    uint64_t dropped;          /* earlier records that the ring has lost */
    size_t count;
    /* Oldest first, with both times set: one that is pending ends at `taken_ns`. */
    mu_record records[MU_RECORD_COUNT];
} mu_snapshot;

static inline int mu_snapshot_job_rank(const mu_snapshot *snapshot, int rank) {
    return mu_job_rank(snapshot->naming->job_ranks, rank);
}

/* "[4, 6]". */
void mu_dump_add_job_ranks(mu_buffer *out, const mu_snapshot *snapshot);
void mu_dump_as_trace(const mu_snapshot *snapshot, mu_buffer *out);
void mu_dump_as_pickle(const mu_snapshot *snapshot, mu_buffer *out);

#endif
