/* Asks every rank where it is. The question is flooded, and each answer retraces its path. Ranks
 * answer from the health thread, so one that is busy or hung answers, and one that is frozen does
 * not. */
#ifndef MU_HEALTH_INQUIRY_H
#define MU_HEALTH_INQUIRY_H

#include "health/health.h"
#include "health/notes.h"

typedef struct mu_call {
    mu_signature signature;
    uint64_t sequence;
    int64_t age_ns; /* since it was posted or, if it is over, since it ended */
    int32_t peer;
    uint8_t exists;
    uint8_t checked; /* on a GPU: the peers have made the same call */
    uint8_t blocks;  /* a thread or a stream waits for it */
    uint8_t unused;
} mu_call;

typedef struct mu_position {
    int32_t rank;
    int32_t awaited; /* the rank whose mail it waits for, or -1 */
    uint64_t collectives_posted;
    mu_call current;  /* the pending operation that holds it up */
    mu_call last;     /* the latest that is over */
    mu_call asked;    /* the collective that the question named */
    int64_t heard_ns; /* on the asker's clock */
} mu_position;

typedef struct mu_asker {
    uint64_t serial;
    int via;
} mu_asker;

typedef struct mu_inquiry {
    mu_asker *askers;       /* the latest question from each rank */
    mu_position *positions; /* made on the first question of our own */
    uint64_t sequence;      /* the collective that we last asked about */
    int64_t others_asked_ns;
} mu_inquiry;

/* With the ledger's lock. */
mu_call mu_call_of(const mu_op *op, int64_t now);
void mu_inquiry_ask(mu_health *health, uint64_t sequence);
/* NULL unless the rank has answered since then. */
const mu_position *mu_inquiry_position(const mu_health *health, int rank, int64_t since);
/* Whether all who are present have. */
bool mu_inquiry_all_answered(const mu_health *health, int64_t since);
bool mu_inquiry_receive_question(mu_health *health, int peer, mu_note *note);
bool mu_inquiry_receive_answer(mu_health *health, mu_note *note);

#endif
