/* How the survivors of a shrink agree on who they are.
 *
 * The lowest rank present coordinates. Each caller sends it a JOIN with its new card. When all who
 * are present have joined it PROPOSEs them, and when all who are present have ACCEPTed it floods a
 * COMMIT. So if any rank ever acts on a list, every rank still present has accepted that list, and
 * a later coordinator proposes the list that it accepted instead of a new one. Being taken for lost
 * is final, and is announced before anything that follows from it, so a rank that wakes up late
 * can neither join in nor go on alone.
 *
 * Across a partition each side commits a list, and an inherited one can name ranks of the other
 * side. So a COMMIT also counts its backers, those who accepted it: two lists that each have a
 * majority of them are the same. tests/spin/agreement.pml is a model of all this. */
#ifndef MU_HEALTH_AGREEMENT_H
#define MU_HEALTH_AGREEMENT_H

#include "base/buffer.h"
#include "health/health.h"
#include "health/notes.h"

/* What the coordinator knows of one rank. */
typedef struct mu_voter {
    mu_card card;
    bool joined;
    uint64_t accepted_ballot;
} mu_voter;

/* All under `lock`. */
typedef struct mu_agreement {
    mu_lock lock;
    mu_bell bell;
    uint64_t round; /* how many shrinks of this group have been committed */

    bool called;
    mu_card card;
    int64_t deadline;
    int joined_with;    /* the coordinator that has our JOIN, or -1 */
    mu_buffer accepted; /* mu_survivor */
    bool accepted_from_another;
    mu_buffer committed;
    int backers;

    mu_voter *voters;
    int64_t cutoff_ns; /* 0: nobody has joined */
    uint64_t ballot;
    int gone_at_ballot; /* -1: nothing is proposed */
} mu_agreement;

void mu_agreement_init(mu_agreement *agreement);
void mu_agreement_free(mu_agreement *agreement);
bool mu_agreement_receive(mu_health *health, int peer, mu_note *note);
void mu_agreement_step(mu_health *health);

#endif
