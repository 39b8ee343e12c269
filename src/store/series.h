/* A series is all the groups that this process opens with one store, name and rank. They take turns
 * to pair up with their peers, and share a little memory. */
#ifndef MU_STORE_SERIES_H
#define MU_STORE_SERIES_H

#include "base/list.h"
#include "store/wait_limit.h"

typedef struct mu_turn {
    mu_list link;
    uint64_t series;
    bool is_queued;
} mu_turn;

void mu_turn_queue(mu_turn *turn, uint64_t series);
/* Until the series' earlier turns have ended; MUSTER_PENDING at the deadline. */
muster_status mu_turn_await(mu_turn *turn, mu_wait_limit limit);
/* Does nothing to a turn that is not queued. */
void mu_turn_end(mu_turn *turn);

/* Zero for a new series, or one that so many others have followed that it is forgotten. */
typedef struct mu_history {
    int64_t last_ticket;
    int64_t last_formed; /* the generation */
    int64_t session;     /* see roll_call.h */
    bool has_called_roll;
    int skipped_opens; /* those that failed with no ticket drawn, since one last succeeded */
} mu_history;

mu_history *mu_history_lock(uint64_t series);
void mu_history_unlock(void);
mu_history mu_history_read(uint64_t series);

#endif
