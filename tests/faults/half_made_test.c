/* A child that one of its ranks fails to make. The linker sends the making here. */
#include "group/group.h"
#include "support/job.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* If set, the failing rank first waits until this has broken. */
static muster_group *awaited_parent;

muster_status __real_mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                           mu_roster *roster, muster_group **child);
muster_status __wrap_mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                           mu_roster *roster, muster_group **child);

muster_status __wrap_mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                           mu_roster *roster, muster_group **child) {
    job_sync();
    while (roster->rank == 1 && awaited_parent &&
           muster_group_ready(awaited_parent, 0) == MUSTER_OK)
        test_sleep_ms(5);
    if (roster->rank == 1)
        return mu_out_of_memory();
    return __real_mu_group_create_child(traits, rendezvous, roster, child);
}

/* Rank 0 waits to hand out shared memory, and so for no mail from the rank that is gone. */
RANKS_TEST(a_child_does_not_wait_for_a_rank_that_has_none, 2) {
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 20000));
    muster_group *child = NULL;
    CHECK_STATUS(muster_group_split(group, 0, 0, &child),
                 rank == 0 ? MUSTER_OK : MUSTER_ERR_SYSTEM);
    if (child)
        CHECK_ERROR(muster_group_close(child), MUSTER_ERR_PEER_LOST, "rank 1");
    muster_group_close(group);
}

RANKS_TEST(a_rank_that_waits_in_the_parent_for_a_frozen_one_is_not_called_frozen, 3) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    muster_group *group = awaited_parent = job_open(NULL);
    muster_group *child = NULL;
    muster_group_split(group, rank / 2, 0, &child);
    if (rank == 2) {
        test_sleep_ms(600);
        job_raise(SIGSTOP);
    }
    if (rank == 0) {
        CHECK_STATUS(muster_group_close(child), MUSTER_ERR_PEER_LOST);
        CHECK(!strstr(muster_last_error(), "frozen"));
    }
    if (rank == 0)
        CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_PEER_LOST, "rank 2", "frozen");
    muster_group_close(group);
}
