/* Calls that are under way while another thread closes their group. */
#include "support/job.h"

#include "group/group.h"

/* Returns once another thread is inside a call on the group. */
static void await_call(muster_group *group) {
    while (group->calls < 2)
        test_sleep_ms(1);
}

static void *close_during_call(void *group) {
    await_call(group);
    muster_group_close(group);
    return NULL;
}

/* Rank 1 never calls, so only the close can end the shrink before the deadline. */
RANKS_TEST(a_shrink_ends, 2) {
    muster_group *group = job_open(NULL);
    muster_group *survivors = NULL;
    pthread_t closer;
    if (rank == 0) {
        CHECK(!pthread_create(&closer, NULL, close_during_call, group));
        CHECK_ERROR(muster_group_shrink(group, 1, &survivors), MUSTER_ERR_ABORTED, "closed");
        CHECK(!pthread_join(closer, NULL));
    }
    job_sync();
    if (rank == 1)
        muster_group_close(group);
}

typedef struct dumper {
    muster_group *group;
    muster_status status;
} dumper;

static void *dump(void *arg) {
    dumper *self = arg;
    self->status = muster_group_dump(self->group, test_folder());
    return NULL;
}

/* Whichever thread goes on first, the dump has the group's memory to its end. */
RANKS_TEST(a_dump_finishes, 1) {
    for (int round = 0; round < 20; round++) {
        dumper writer = {job_open(NULL), MUSTER_PENDING};
        pthread_t thread;
        mu_ledger_lock(&writer.group->ledger);
        CHECK(!pthread_create(&thread, NULL, dump, &writer));
        await_call(writer.group);
        mu_ledger_unlock(&writer.group->ledger);
        CHECK_OK(muster_group_close(writer.group));
        CHECK(!pthread_join(thread, NULL));
        CHECK_OK(writer.status);
    }
}
