/* Tells a group's ranks how many processes wait to join. A thread on rank 0 asks the store, so that
 * a program can look in every step at no cost. */
#ifndef MU_GROUP_JOINERS_H
#define MU_GROUP_JOINERS_H

#include "base/thread.h"
#include "store/rendezvous.h"

/* Zero until the program first asks. Under the ledger's lock until the group has closed. */
typedef struct mu_joiner_watch {
    mu_rendezvous *rendezvous; /* the thread's own */
    int stop_fd;
    mu_thread thread;
} mu_joiner_watch;

/* Once the group has closed. */
void mu_joiner_watch_stop(mu_joiner_watch *watch, int64_t deadline);

#endif
