/* Finds the rank that keeps the others waiting, without comparing clocks.
 *
 * A collective that needs every rank ends everywhere at about the same moment. So the rank on which
 * it took the shortest time came last, and what it took longer on the others is their wait. Now and
 * then rank 0 starts a survey of the latest collectives: the ranks' durations are merged up a
 * binomial tree, and the result goes back down, so that every rank keeps the same tally.
 *
 * Time is cut into epochs of about one step of the program. An epoch's vote goes to the rank that
 * cost the others most in it. A rank is named only if it has far more of the latest votes than
 * chance would give it, so one long stall names nobody. */
#ifndef MU_CONTROL_STRAGGLERS_H
#define MU_CONTROL_STRAGGLERS_H

#include "control/calls.h"
#include "control/node.h"

enum { MU_MOST_SURVEYED = 256, MU_EPOCHS_KEPT = 64 };

/* One collective, over the ranks that have been merged. */
typedef struct mu_sample {
    int64_t shortest_ns; /* negative: some rank has no duration for it */
    int64_t total_ns;
    int64_t span_ns; /* since the end of the one before, on the rank that merges */
    int64_t last;    /* the rank with the shortest duration */
} mu_sample;

typedef struct mu_lateness {
    uint64_t times_last;
    int64_t cost_ns; /* how long the others waited for it, on average among them */
    uint64_t epoch;
    int64_t epoch_cost_ns;
} mu_lateness;

typedef struct mu_vote {
    int rank;     /* -1: nobody cost much */
    double share; /* of the epoch's time */
} mu_vote;

typedef struct mu_tally {
    mu_lateness *ranks; /* made with the first sample */
    uint64_t compared;
    uint64_t epochs;
    int64_t epoch_ns;
    int64_t epoch_target_ns;
    int64_t longest_work_ns; /* between two collectives of this epoch */
    int leader;              /* of this epoch */
    mu_vote votes[MU_EPOCHS_KEPT];
    int straggler; /* -1: none */
    double share;  /* of the others' time that it costs them, beyond what a typical rank does */
} mu_tally;

typedef struct mu_stragglers {
    uint64_t first; /* the collectives of the latest survey */
    uint64_t count;
    int awaited; /* children that have yet to answer */
    bool needs_own;
    bool has_warned;
    int64_t next_survey_ns;
    mu_sample *samples; /* while a survey is open */
    mu_tally tally;
} mu_stragglers;

/* Does this rank's part of a survey. On rank 0, starts one if it is time. */
void mu_stragglers_review(mu_control *control, const mu_calls *calls);
/* On rank 0, once: true if the straggler has come to cost more than a tenth. */
bool mu_stragglers_take_warning(mu_control *control, const char *label, mu_text *warning);
bool mu_stragglers_receive(mu_control *control, int sender, mu_note *note);
void mu_stragglers_free(mu_stragglers *stragglers);

/* ---- tally.c ---- */

#define MU_EMPTY_TALLY ((mu_tally){.straggler = -1})
/* A sample of all `size` ranks. Without memory it is dropped. */
void mu_tally_add(mu_tally *tally, int size, const mu_sample *sample);

#endif
