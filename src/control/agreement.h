/* How the ranks that are present agree on a value: a shrink's survivors, or whether a split or grow
 * takes place.
 *
 * The lowest rank present coordinates. Each rank sends it a JOIN with its vote. When all who are
 * present have joined it PROPOSEs a value, and when all who are present have ACCEPTed that it
 * announces a COMMIT. So if any rank ever acts on a value, every rank still present has accepted
 * it, and a later coordinator proposes the value that it accepted instead of a new one. Being taken
 * for lost is final, and is announced before anything that follows from it, so a rank that wakes up
 * late can neither join in nor go on alone.
 *
 * Across a partition each side commits a value, and an inherited list can name ranks of the other
 * side. So a COMMIT also counts its backers, those who accepted it: two values that each have a
 * majority of them are the same. */
#ifndef MU_CONTROL_AGREEMENT_H
#define MU_CONTROL_AGREEMENT_H

#include "control/node.h"

/* A value is a rising list of ranks. */
typedef enum mu_subject {
    MU_WHO_IS_GONE,  /* those that are not present */
    MU_WHO_VOTED_NO, /* the first that did, if any */
    MU_SUBJECT_COUNT
} mu_subject;

/* What the coordinator knows of one rank. */
typedef struct mu_voter {
    bool joined;
    bool votes_no;
    uint32_t accepted_ballot;
} mu_voter;

typedef struct mu_agreement {
    mu_subject subject;
    uint64_t round;      /* how many values have been committed */
    mu_buffer committed; /* the last of them, as int32_t */
    uint64_t committed_digest;
    int backers;

    bool has_joined;
    bool votes_no;
    int64_t deadline;
    int joined_with; /* the coordinator that has our JOIN, or -1 */
    mu_buffer accepted;
    bool has_accepted;
    bool accepted_from_another;

    /* As the coordinator. */
    mu_voter *voters;  /* NULL: nobody has joined */
    int64_t cutoff_ns; /* when those who have not are left out */
    uint32_t ballot;
    int present_at_ballot; /* 0: nothing is proposed */
    int joins_accounted;   /* so many of the highest ranks have joined or are gone */
    int accepts_accounted; /* the same for this ballot's ACCEPT */
} mu_agreement;

/* Takes part in the current round, or changes this rank's vote. Ranks that have not joined after
 * three quarters of the time until `deadline` are lost. */
void mu_agreement_join(mu_agreement *agreement, bool votes_no, int64_t deadline);
/* Somebody has seen the current round end. False if this rank has not accepted that value. */
bool mu_agreement_learn_commit(mu_control *control, mu_agreement *agreement, uint64_t digest,
                               int64_t backers);
bool mu_agreement_receive(mu_control *control, int sender, mu_note *note);
int64_t mu_agreement_step(mu_control *control, mu_agreement *agreement);
void mu_agreement_free(mu_agreement *agreement);

#endif
