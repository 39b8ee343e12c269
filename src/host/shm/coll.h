/* Collectives among the ranks of one machine, in rounds.
 *
 * In a round each rank puts data in the slots, publishes its cell, waits for everybody's, and takes
 * what it needs straight from the slots. Two for each rank are enough: whoever has published a
 * round has finished taking from the one before. The first round's cells carry the signatures, so
 * every rank checks every other before it takes a byte. The root of a broadcast that fits its cell
 * takes nothing, so it goes on and checks in a later round. Every function is called with the
 * ledger's lock. */
#ifndef MU_HOST_SHM_COLL_H
#define MU_HOST_SHM_COLL_H

#include "host/heap/views.h"
#include "host/shm/copy.h"

typedef struct mu_shm_coll mu_shm_coll;

/* A way through one collective. */
typedef struct mu_algorithm {
    /* Sets `steps`, `chunk`, `longest` and `put_bytes`. */
    void (*plan)(mu_shm_coll *coll);
    void (*put)(mu_shm_coll *coll);
    void (*take)(mu_shm_coll *coll);
    size_t lends_from; /* so many bytes in a block; see lending.c */
} mu_algorithm;

/* A sliced reduction puts results behind the inputs, and not in every step. */
typedef enum mu_slot_use { MU_FOR_INPUTS, MU_FOR_RESULTS } mu_slot_use;

struct mu_shm_coll {
    const mu_segment *segment;
    mu_views *views;
    mu_health *health;
    int count;
    int index;
    uint64_t rounds_published;
    uint64_t rounds_done;
    int rounds_unchecked; /* the latest of those done, which this rank left without waiting */
    uint64_t slot_turn;
    /* Before each use, two ranks swap the places where each puts data for the other alone. So a
     * rank writes the lines that it has read last, and which are in its own cache. */
    bool swapped[2][2]; /* by turn and by use */
    mu_handover handover;
    int arrived; /* ranks seen so far in the round after `rounds_done` */
    bool owes_notification;
    bool stuck; /* on a mismatch or a spoilt loan, until the group fails */

    /* The collective under way. */
    const mu_op *op;
    const mu_op *blamed;
    const mu_algorithm *algorithm;
    size_t element_size;
    bool streams_output;
    size_t step;
    size_t steps;
    size_t chunk;     /* elements of each block that one step moves */
    size_t put_bytes; /* the most that a rank puts in a step */
    const void **sources;
    size_t longest; /* the most elements that a rank takes of any one block */

    /* See lending.c. */
    enum { MU_STAGED, MU_UNDECIDED, MU_IN_PLACE } way;
    size_t first_step; /* that moves data */
    size_t *starts;    /* for an all_to_all_v: where this rank's block starts in each input */
    const char **lent; /* for each rank, the block of its input that this one reads */
};

muster_status mu_shm_coll_init(mu_shm_coll *coll, mu_views *views, mu_health *health);
void mu_shm_coll_free(mu_shm_coll *coll);

/* Whether the ranks have only to compare signatures, as for a barrier or the check of a kernel. */
bool mu_shm_coll_is_signature_only(const mu_op *op);
/* Publishes such an operation ahead of its turn, so that a burst of them needs no lock-step. All
 * that come before it must have been announced too. False if too many are. */
bool mu_shm_coll_announce(mu_shm_coll *coll, const mu_op *op);

/* Begins the next collective, whose root and blocks go by place on this machine. Its signature is
 * checked as that of `blamed`, which is `op` unless that is a stage of a larger collective. */
void mu_shm_coll_start(mu_shm_coll *coll, const mu_op *op, const mu_op *blamed, size_t out_bytes);
/* Takes at most one step; true if it did. `op` is NULL once the collective is over. */
bool mu_shm_coll_advance(mu_shm_coll *coll);
/* Wakes the peers that sleep. Its fence waits for our last store, so it comes after a first look
 * at their cells, whose misses then overlap ours. It must come before the lock is dropped. */
void mu_shm_coll_notify(mu_shm_coll *coll);

static inline mu_round_cell *mu_shm_coll_cell(const mu_shm_coll *coll, int index, uint64_t round) {
    return &mu_segment_head(coll->segment, index)->rounds[round % MU_ROUND_CELLS];
}

/* ---- For algorithms. `back` counts steps before this one ---- */

static inline bool mu_shm_coll_puts_in_cell(const mu_shm_coll *coll) {
    return coll->put_bytes <= MU_ROUND_INLINE;
}

static inline bool mu_shm_coll_is_swapped(const mu_shm_coll *coll, mu_slot_use use, int back) {
    return !mu_shm_coll_puts_in_cell(coll) && coll->swapped[(coll->slot_turn - back) % 2][use];
}

/* The cell or the slot that belongs to the rank at `index`. */
static inline char *mu_shm_coll_place(const mu_shm_coll *coll, int index, int back) {
    if (mu_shm_coll_puts_in_cell(coll))
        return mu_shm_coll_cell(coll, index, coll->rounds_done + 1 - back)->payload;
    return mu_segment_slot(coll->segment, index, coll->slot_turn - back);
}

/* What the rank at `index` puts for all the others. Only in a group of two is that for one alone.
 */
static inline char *mu_shm_coll_slot_for(const mu_shm_coll *coll, mu_slot_use use, int index) {
    return mu_shm_coll_place(coll,
                             index ^ (coll->count == 2 && mu_shm_coll_is_swapped(coll, use, 0)), 0);
}

static inline char *mu_shm_coll_slot(const mu_shm_coll *coll, int index) {
    return mu_shm_coll_slot_for(coll, MU_FOR_INPUTS, index);
}

/* ---- lending.c ---- */

/* Once the steps that move data are planned. Every rank comes to the same answer. */
static inline void mu_shm_coll_consider_lending(mu_shm_coll *coll) {
    if (MU_UNLIKELY(coll->longest * coll->element_size >= coll->algorithm->lends_from) &&
        coll->count > 1)
        coll->way = MU_UNDECIDED;
}

/* Before the first put of data, and in place of it if this returns true. */
bool mu_lending_offer(mu_shm_coll *coll);
/* Once all have published that round. True if the collective is to start over, in the way chosen.
 */
bool mu_lending_decide(mu_shm_coll *coll);

const mu_algorithm *mu_algorithm_for(const mu_shm_coll *coll, const mu_op *op);

#endif
