/* Asks every rank where it is. The question is flooded, and each answer retraces its path. The
 * control plane answers, so a rank that is busy or hung does, and one that is frozen does not. */
#ifndef MU_CONTROL_INQUIRY_H
#define MU_CONTROL_INQUIRY_H

#include "control/calls.h"
#include "control/node.h"

typedef struct mu_position {
    int32_t rank;
    int32_t awaited;   /* the rank whose mail it waits for, or -1 */
    uint64_t is_stuck; /* its operations cannot be looked at, so the rest is unknown */
    uint64_t collectives_posted;
    mu_counts counts;
    mu_call current;  /* the pending operation that holds it up */
    mu_call last;     /* the latest that is over */
    mu_call asked;    /* the collective that the question named */
    int64_t heard_ns; /* on the asker's clock */
} mu_position;

/* The latest question of one rank. */
typedef struct mu_asker {
    uint64_t rank;
    uint64_t serial;
    uint64_t sequence;
    int via;
    enum { MU_ANSWERED, MU_UNANSWERED, MU_TOLD_STUCK } state;
} mu_asker;

typedef struct mu_inquiry {
    mu_map askers;
    bool owes_answers;
    int64_t owed_ns;
    int64_t others_asked_ns; /* when another rank's question or answer last came by */

    mu_position *positions; /* made on the first question of our own */
    uint64_t sequence;      /* the collective that we last asked about */
    int64_t asked_ns;
    int answers; /* since then */
    int64_t answered_ns;
} mu_inquiry;

void mu_inquiry_ask(mu_control *control, uint64_t sequence);
/* Answers the questions that have come, this rank's own included. */
void mu_inquiry_answer(mu_control *control, const mu_calls *calls);
/* NULL unless the rank has answered since then. */
const mu_position *mu_inquiry_position(const mu_control *control, int rank, int64_t since);
/* Whether all who are present have, and none is stuck. */
bool mu_inquiry_all_answered(const mu_control *control, int64_t since);

bool mu_inquiry_receive_question(mu_control *control, int sender, mu_note *note);
bool mu_inquiry_receive_answer(mu_control *control, mu_note *note);
int64_t mu_inquiry_step(mu_control *control);
void mu_inquiry_free(mu_inquiry *inquiry);

#endif
