/* How a silent rank comes to be lost, and why one accuser is not enough.
 *
 * A rank that has not heard from a neighbour's process for half the limit floods a SUSPECT. If that
 * reaches the suspect by any path, it floods an ALIVE. If none has come when the limit is over, the
 * accuser announces the loss.
 *
 * But the accuser may be the one that was cut off, and its news may get out once the network heals.
 * So a rank believes an accusation only if it has itself seen a suspicion go unanswered for half as
 * long as the sender did. Until then the accusation waits on its link, with all that follows it,
 * and the link counts as silent. So ranks that gave up on a healthy one are lost in their turn.
 *
 * A rank believes an accusation against itself if its process has just been stopped for long.
 *
 * If two ranks cannot hear each other, though both answer by other paths, one of them leaves. */
#ifndef MU_CONTROL_LIVENESS_H
#define MU_CONTROL_LIVENESS_H

#include "control/node.h"

typedef struct mu_suspect {
    uint64_t rank;
    uint64_t raised;    /* the number of the latest suspicion */
    uint64_t answered;  /* and of the latest that it answered */
    bool in_group_only; /* its link is held, so an answer in another group does not count */
    int64_t changed_ns;
} mu_suspect;

typedef struct mu_liveness {
    mu_map suspects;
    int64_t due_ns;
} mu_liveness;

/* How long a suspicion of the rank's process has lately gone unanswered, in any of our groups. */
int64_t mu_liveness_suspected(const mu_control *control, int rank);
/* False for an accusation that has to wait. */
bool mu_liveness_believes(const mu_control *control, const mu_note *note);
/* Gives the accused a chance to answer. */
void mu_liveness_check_accusation(mu_control *control, const mu_note *note);
/* Whether this process was lately stopped for so long that the others may have given up on it. */
bool mu_liveness_was_stopped(const mu_control *control);

void mu_liveness_tell_new_link(mu_control *control, int rank);
bool mu_liveness_receive(mu_control *control, mu_note *note);
int64_t mu_liveness_step(mu_control *control);
void mu_liveness_free(mu_control *control);

#endif
