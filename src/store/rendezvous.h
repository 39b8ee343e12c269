/* How the ranks of a new group find each other: the launcher's variables, the store, and the keys
 * in it. A rank's peer info is a run of bytes that means nothing here. Calls that block end at
 * their deadline, or once `cancel_fd` is readable. */
#ifndef MU_STORE_RENDEZVOUS_H
#define MU_STORE_RENDEZVOUS_H

#include "base/settings.h"
#include "base/socket.h"
#include "store/wait_limit.h"

typedef struct mu_rendezvous mu_rendezvous;

typedef struct mu_place {
    int rank;
    int size;
    int local_rank;
} mu_place;

/* Validates the options and the launcher's variables, and never blocks. Groups of one name that a
 * process creates pair up with their peers' in this order. A joiner gets only its local rank. */
muster_status mu_rendezvous_create(const muster_options *options, const mu_settings *settings,
                                   bool joiner, mu_rendezvous **rendezvous, mu_place *place);
/* Children share it, so a hosted store lasts as long as any of them. */
mu_rendezvous *mu_rendezvous_retain(mu_rendezvous *rendezvous);
void mu_rendezvous_release(mu_rendezvous *rendezvous);

/* Hosts or reaches the store. Gives this machine's address, with port 0, on the interface that the
 * peers should use. A group of one with no rendezvous gets loopback and no store. */
muster_status mu_rendezvous_reach(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                  mu_address *local);

/* The same without a store: MUSTER_INTERFACE's address; else, if the launcher shows several
 * machines, that of the first interface that leads off this one; else loopback. Digits alone. */
muster_status mu_rendezvous_probe_address(const mu_settings *settings, mu_text *found);

typedef struct mu_exchange {
    const void *info;
    size_t info_size;
    const int *wanted; /* other ranks, whose infos go to `infos` in this order */
    int wanted_count;
    void *infos;
    /* Whether another live process still has that info's group open; takes up to 200 ms. */
    bool (*is_held_elsewhere)(const void *info);
} mu_exchange;

/* Publishes this rank's info and fetches those wanted, in O(1) round trips. A failure here (a rank
 * taken twice, two world sizes, a timeout with the list of the missing) is passed on to the ranks
 * that wait in the store. */
muster_status mu_rendezvous_exchange(mu_rendezvous *rendezvous, const mu_exchange *exchange,
                                     mu_wait_limit limit);
/* Forming failed after the exchange: tells the ranks that still wait in the store, unless another
 * has. If one has, returns its status and error instead. Best effort, within a second. */
muster_status mu_rendezvous_fail(mu_rendezvous *rendezvous, muster_status status, const char *text);
/* After a timeout: the error that lists the ranks that never came, or MUSTER_OK if all did. */
muster_status mu_rendezvous_find_missing(mu_rendezvous *rendezvous);
/* Forming is over, well or badly: drops the connection. */
void mu_rendezvous_leave(mu_rendezvous *rendezvous);

/* Growing. A joiner reaches the store, applies with its info and waits for an answer, which it
 * frees. The growing group's rank 0 takes applications in order, hosting the store anew if its
 * host is gone, and answers each by its ticket. All end with mu_rendezvous_leave. */
muster_status mu_rendezvous_apply(mu_rendezvous *rendezvous, const void *info, size_t info_size,
                                  mu_wait_limit limit, void **answer, size_t *answer_size);
/* When a job ends, `muster run` stops the replacements that have not called this. */
void mu_rendezvous_note_admission(const mu_rendezvous *rendezvous);
/* Whether this is a spare of `muster run` that has not called it, and so needs no deadline. */
bool mu_rendezvous_is_idle_spare(void);
/* Without `waits`, MUSTER_PENDING if there is none. */
muster_status mu_rendezvous_take_application(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                             bool waits, void *info, size_t info_size,
                                             int64_t *ticket);
muster_status mu_rendezvous_answer(mu_rendezvous *rendezvous, int64_t ticket, const void *answer,
                                   size_t answer_size, mu_wait_limit limit);
/* Those not yet taken, some of which may have been withdrawn. */
muster_status mu_rendezvous_count_applications(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                               int64_t *waiting);
/* For another thread to count with, once the group has formed. */
muster_status mu_rendezvous_copy(const mu_rendezvous *rendezvous, mu_rendezvous **copy);

#endif
