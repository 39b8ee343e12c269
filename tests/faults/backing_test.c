/* A shrink in which one rank is left alone with the list that its coordinator proposed. It cannot
 * tell that from a partition, across which the others go on with another list. */
#include "control/control.h"
#include "support/job.h"

#include <signal.h>

__typeof__(mu_links_send) __real_mu_links_send, __wrap_mu_links_send;

void __wrap_mu_links_send(mu_control *control, int rank, const mu_note *note) {
    __real_mu_links_send(control, rank, note);
    if (control->rank != 0 || note->type != MU_NOTE_PROPOSE)
        return;
    mu_peers_flush(control->node);
    job_mark_victim(2);
    kill(job_pid(2), SIGKILL);
    job_raise(SIGKILL);
}

RANKS_TEST(a_rank_left_alone_is_no_majority, 3) {
    muster_group *group = job_open(NULL), *survivors = NULL;
    job_sync();
    muster_status status = muster_group_shrink(group, 2, &survivors);
    if (rank == 1)
        CHECK_ERROR(status, MUSTER_ERR_PEER_LOST, "only 1 of the 2 needed");
    muster_group_close(group);
}
