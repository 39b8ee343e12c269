/* One rank's part in the control plane of one group. See node.h for how it is driven. */
#ifndef MU_CONTROL_CONTROL_H
#define MU_CONTROL_CONTROL_H

#include "control/agreement.h"
#include "control/change.h"
#include "control/informed.h"
#include "control/inquiry.h"
#include "control/links.h"
#include "control/liveness.h"
#include "control/mailbox.h"
#include "control/members.h"
#include "control/shrink.h"
#include "control/stragglers.h"
#include "control/watchdog.h"

/* What the driver has to do. It clears these. */
enum {
    MU_NEWS_FOR_CALLERS = 1,  /* something that a call may wait for has happened */
    MU_NEWS_FOR_BACKENDS = 2, /* there is a verdict, or a message on a topic */
    MU_NEWS_REVIEW_DUE = 4    /* call mu_watchdog_review */
};

struct mu_control {
    mu_node *node;
    int rank;
    int size;
    int64_t liveness_ns;
    mu_peer_info *peers;  /* the driver's, one for each rank; a rank's first info stands */
    const int *job_ranks; /* the driver's, for messages; may be NULL */

    mu_list in_node;
    unsigned news;
    bool attached;
    bool met; /* all of `peers` is known */
    bool failed;
    bool closed;
    bool out_of_memory; /* a note may have been lost, so this rank leaves the group */
    mu_links links;
    mu_membership members;
    mu_liveness liveness;
    mu_mailbox mailbox;
    mu_inquiry inquiry;
    mu_watchdog watchdog;
    mu_shrink shrink;
    mu_change change;
    mu_informed informed;
    mu_stragglers stragglers;
    mu_verdict verdict;
    mu_verdict tree_cause; /* if it has a status, the groups that descend from this one fail too */
};

static inline mu_control *mu_control_at(mu_list *item) {
    return MU_CONTAINER(item, mu_control, in_node);
}

static inline int64_t mu_control_now(const mu_control *control) {
    return control->node->clock.now;
}

static inline bool mu_control_has_rank(const mu_control *control, int64_t rank) {
    return rank >= 0 && rank < control->size;
}

/* `control` starts as zero with its first five fields filled in. */
void mu_control_init(mu_control *control);
/* Once this rank's own info is in `peers`, and its endpoint is open. */
void mu_control_attach(mu_control *control);
#define MU_MOST_NEIGHBOURS 31
/* The ranks that this one links to from the start, 2^k places on. Returns how many. */
int mu_control_neighbours(const mu_control *control, int *ranks);
/* Does nothing if the rank is known already. */
void mu_control_learn_peer(mu_control *control, int rank, const mu_peer_info *info);
/* Once all of `peers` is filled in. */
void mu_control_meet(mu_control *control);
/* Breaks the group on every rank, unless it is broken already. */
void mu_control_fail(mu_control *control, const mu_verdict *verdict);
/* The same, and has every rank break the groups that descend from this one. */
void mu_control_abort_tree(mu_control *control, const mu_verdict *cause);
void mu_control_fail_for_shortage(mu_control *control, const char *cause);
/* Tells the others that this rank has closed. It is to be freed once its links are drained. */
void mu_control_close(mu_control *control, uint64_t collectives);
void mu_control_free(mu_control *control);

/* The endpoint that a rank has in a child, given the one it has in the parent. So the ranks of a
 * child know how to reach each other without being told. */
typedef enum mu_child_kind {
    MU_CHILD_OF_SHRINK,
    MU_CHILD_OF_CHANGE,
    MU_SUBGROUP_CHILD
} mu_child_kind;
uint64_t mu_child_endpoint(uint64_t parent_endpoint, mu_child_kind kind, uint64_t number);

/* ---- Within this layer ---- */

/* Returns when the next step is due. */
int64_t mu_control_step(mu_control *control);
/* False for a malformed note. */
bool mu_control_receive(mu_control *control, int sender, mu_note *note);
/* Returns `allocation`. If that is NULL, the group fails and this rank leaves it. */
void *mu_control_need(mu_control *control, void *allocation);

#endif
