/* Training that outlives a rank. Rank 0 is killed part of the way through, and the others shrink
 * the group and train on. With `--grow` they later take in the process that the launcher started in
 * its place. Batches are shared among whoever is there, so the loss is that of an undisturbed run.
 *
 *     muster run -n 4 --keep-going -- example_elastic
 *     muster run -n 4 --restarts 1 -- example_elastic --grow */
#include "check.h"
#include "network.h"

#include <signal.h>
#include <string.h>

enum { KILL_AT_STEP = 60, GROW_AT_STEP = 140 };

/* All that a rank needs to carry on. */
typedef struct checkpoint {
    int step;
    int full_size;
    network net;
} checkpoint;

static muster_status take_step(muster_group *group, checkpoint *state, pass *work) {
    pass_begin(work, state->step);
    compute_gradients(&state->net, work,
                      share_of(BATCH, muster_group_rank(group), muster_group_size(group)));
    muster_collective sums[] = {
        {MUSTER_ALL_REDUCE, work->gradients, work->gradients, LAYERS * LAYER_PARAMETERS, MUSTER_F32,
         MUSTER_SUM, 0},
        {MUSTER_ALL_REDUCE, &work->loss, &work->loss, 1, MUSTER_F32, MUSTER_SUM, 0}};
    muster_status status = muster_coalesce(group, sums, 2, NULL);
    if (status != MUSTER_OK)
        return status; /* the gradients are garbage now, but the network is untouched */
    update(&state->net, work, ALL_LAYERS);
    state->step++;
    if (muster_group_rank(group) == 0)
        print_progress(work, muster_group_size(group));
    return MUSTER_OK;
}

/* A failure can leave some ranks a step ahead, and a newcomer has nothing, so all take rank 0's
 * state. They receive into a copy, because a broadcast that fails spoils its buffer. */
static muster_status agree_on_state(muster_group *group, checkpoint *state) {
    checkpoint copy = *state;
    muster_status status = muster_broadcast(group, &copy, sizeof copy, MUSTER_U8, 0, NULL);
    if (status == MUSTER_OK)
        *state = copy;
    return status;
}

static muster_status move_to(muster_group **group, muster_group *next, checkpoint *state) {
    muster_group_close(*group);
    *group = next;
    return agree_on_state(next, state);
}

static muster_status shrink(muster_group **group, checkpoint *state) {
    char cause[512];
    snprintf(cause, sizeof cause, "%s", muster_last_error());
    /* Asking for a majority means that only one side of a cut network goes on. */
    muster_group *survivors = NULL;
    check(muster_group_shrink(*group, muster_group_size(*group) / 2 + 1, &survivors));
    if (muster_group_rank(survivors) == 0)
        printf("%s\nshrank to %d ranks\n", cause, muster_group_size(survivors));
    return move_to(group, survivors, state);
}

static muster_status grow(muster_group **group, checkpoint *state) {
    muster_group *grown = NULL;
    check(muster_group_grow(*group, state->full_size, &grown));
    if (muster_group_rank(grown) == 0)
        printf("grew to %d ranks\n", muster_group_size(grown));
    return move_to(group, grown, state);
}

static muster_status begin(muster_group **group, checkpoint *state) {
    const muster_options *options = MUSTER_OPTIONS(.name = "elastic");
    const char *restarts = getenv("MUSTER_RESTART_COUNT");
    if (restarts && strcmp(restarts, "0") != 0) {
        check(muster_group_join(options, group));
        return agree_on_state(*group, state);
    }
    check(muster_group_open(options, group));
    network_init(&state->net);
    state->full_size = muster_group_size(*group);
    return MUSTER_OK;
}

int main(int argc, char **argv) {
    static checkpoint state;
    static pass work;
    bool grows = argc > 1 && strcmp(argv[1], "--grow") == 0;
    muster_group *group = NULL;
    muster_status status = begin(&group, &state);
    while (status != MUSTER_OK || state.step < STEPS) {
        bool is_full = muster_group_size(group) == state.full_size;
        if (status != MUSTER_OK)
            status = shrink(&group, &state);
        else if (is_full && state.step == KILL_AT_STEP && muster_group_rank(group) == 0)
            raise(SIGKILL);
        else if (!is_full && grows && state.step == GROW_AT_STEP)
            status = grow(&group, &state);
        else
            status = take_step(group, &state, &work);
    }
    bool reports = muster_group_rank(group) == 0;
    check(muster_group_close(group));
    return reports && !matches_one_process(work.loss, ROUNDING_TOLERANCE);
}
