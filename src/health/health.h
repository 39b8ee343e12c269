/* A group's control plane, as the layers above see it: membership, liveness, deadlines and
 * diagnosis. It carries their messages, and without UCX their data. src/control/ has the
 * protocols, and this layer runs them on real sockets, threads and time. */
#ifndef MU_HEALTH_HEALTH_H
#define MU_HEALTH_HEALTH_H

#include "base/socket.h"
#include "control/informed.h"
#include "control/mailbox.h"
#include "op/ledger.h"

typedef struct mu_health mu_health;

/* Runs on a worker thread with no lock held, one at a time for each group. It may take the
 * ledger's lock. While it blocks, the group's failure waits. */
typedef void mu_topic_handler(void *arg, int peer, const void *data, size_t length);

/* Messages that came earlier were kept, and are delivered first. */
void mu_health_subscribe(mu_health *health, mu_topic topic, mu_topic_handler *handler, void *arg);
/* From any thread, with or without the ledger's lock; never blocks. Messages to one peer on one
 * topic arrive in order, or else the group fails or the peer has closed. Does nothing once this
 * rank has closed. */
void mu_health_send(mu_health *health, int peer, mu_topic topic, const void *data, size_t length);

/* These block, without the ledger's lock, until done or the group fails, which it does at the
 * deadline of forming or of the pending operation that they serve. `members` lists the ranks that
 * take part (NULL: the first `count`), and `key` names the collective among them. */
muster_status mu_health_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                   const void *item, size_t item_size, void *items);
/* Every rank answers yes or no. Each field is the lowest rank with that answer; -1 if none. */
typedef struct mu_votes {
    int first_no;
    int first_yes;
} mu_votes;

muster_status mu_health_vote(mu_health *health, uint64_t key, bool answer, mu_votes *votes);
/* From the first member to the rest. */
muster_status mu_health_broadcast(mu_health *health, const int *members, int count, uint64_t key,
                                  void *data, size_t length);

/* Valid from when the ranks have met. */
const mu_peer_info *mu_health_peer(const mu_health *health, int rank);
/* At any time; its pid is 0 before the group has an endpoint. */
mu_peer_info mu_health_own_info(mu_health *health);
/* For messages. The list must last as long as the group. */
void mu_health_set_job_ranks(mu_health *health, const int *job_ranks);
/* Whether the rank has closed or is lost. */
bool mu_health_is_gone(const mu_health *health, int rank);
/* Whether any rank is. Takes no lock, so that a send need not wait for the control thread. */
bool mu_health_is_any_gone(const mu_health *health);
/* After a failure: how far this rank is informed; see control/informed.h. */
void mu_health_set_informed(mu_health *health, int level);
/* The lowest level among the ranks that this one can still reach, itself included. */
int mu_health_least_informed(const mu_health *health);
/* After a failure, waits briefly for the recorder's dump, in case the program exits at once. */
void mu_health_await_dump(mu_health *health);

/* Has every rank break this group, and then call its handler on a worker thread with no lock. */
typedef void mu_tree_handler(void *arg, const mu_verdict *cause);
void mu_health_abort_tree(mu_health *health, const mu_verdict *cause);
/* Before mu_health_start. */
void mu_health_on_tree_abort(mu_health *health, mu_tree_handler *handler, void *arg);

/* See control/stragglers.h. Once the group has stopped, nobody is late. */
int mu_health_straggler(const mu_health *health);
muster_lateness mu_health_lateness(const mu_health *health, int rank);

/* Readable once the group has failed: the `cancel_fd` of whatever blocks on its behalf. It exists
 * only while somebody holds it. A new group starts with one hold, which is its forming's. */
int mu_health_failure_fd(const mu_health *health);
muster_status mu_health_hold_failure_fd(mu_health *health);
void mu_health_release_failure_fd(mu_health *health);

/* With the ledger's lock: a peer's signature differs from this collective's. The backend leaves the
 * operation pending; the group fails once the ranks have been asked who is in the minority. */
void mu_health_report_mismatch(mu_health *health, const mu_op *op);
/* From any thread, for a death that was seen for certain. */
void mu_health_report_death(mu_health *health, int rank);

/* `*health` is to be destroyed even on error. */
muster_status mu_health_create(mu_ledger *ledger, mu_health **health);
/* Once the backends are plugged in. Deadlines hold from here on. */
muster_status mu_health_start(mu_health *health);
/* Tells the peers that this rank has closed, and ends the calls that block. */
void mu_health_stop(mu_health *health);
void mu_health_destroy(mu_health *health);

#endif
