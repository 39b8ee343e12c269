/* A sequence is made of rounds. A round posts its steps, so that many are in flight, and only then
 * waits for those that are left, in any order. */
#include "model/step.h"
#include "support/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_IN_FLIGHT = 12, DEEPEST_CHILD = 2, STEPS_ON_A_CHILD = 5 };

typedef struct flight {
    step *steps[MOST_IN_FLIGHT];
    int posted;
    int finished;
} flight;

static sequence begin_sequence(muster_group *group, const model_target *target, uint64_t seed) {
    sequence run = {.target = target,
                    .group = group,
                    .rank = muster_group_rank(group),
                    .size = muster_group_size(group),
                    .shared = seed};
    CHECK(run.size >= 1 && run.size <= MODEL_MOST_RANKS);
    run.own = test_random(&run.shared) + run.rank;
    return run;
}

static void post_barrier(sequence *run) {
    step_describe(run->current, " barrier");
    step_upload(run);
    muster_call how = step_call(run, draw(&run->own, 2));
    step_posted(run, muster_barrier(run->group, &how));
}

static step *post_step(sequence *run) {
    run->current = test_alloc(sizeof *run->current);
    step_describe(run->current, "%s, step %d, rank %d of %d:", run->label, ++run->steps_taken,
                  run->rank, run->size);
    size_t choice = draw(&run->shared, 20);
    if (choice < 13)
        post_collective(run);
    else if (choice < 15)
        post_coalesced(run);
    else if (choice < 19)
        post_transfers(run);
    else
        post_barrier(run);
    return run->current;
}

static void finish_one(sequence *run, flight *air) {
    size_t chosen = air->finished + draw(&run->own, air->posted - air->finished);
    step *posted = air->steps[chosen];
    air->steps[chosen] = air->steps[air->finished];
    air->steps[air->finished++] = posted;
    step_finish(run, posted);
}

static void take_off(sequence *run, flight *air, int steps) {
    while (air->posted < steps) {
        air->steps[air->posted++] = post_step(run);
        if (draw(&run->own, 5) == 0)
            finish_one(run, air);
    }
}

static void check_ok(const sequence *run, const char *what, muster_status status) {
    if (status != MUSTER_OK)
        FAIL("%s, %s after step %d: %s: %s", run->label, what, run->steps_taken,
             muster_status_name(status), muster_last_error());
}

static void land(sequence *run, flight *air) {
    if (draw(&run->own, 4) == 0)
        check_ok(run, "flush", muster_group_flush(run->group));
    while (air->finished < air->posted)
        finish_one(run, air);
}

static void free_flight(const model_target *target, const flight *air) {
    for (int i = 0; i < air->posted; i++)
        step_free(target, air->steps[i]);
}

typedef struct membership {
    int ranks[MODEL_MOST_RANKS];
    int size;
    int color;
} membership;

static muster_group *split(sequence *run, membership *members) {
    enum { COLORS = 3, KEYS = 3 };
    int colors[MODEL_MOST_RANKS] = {0}, keys[MODEL_MOST_RANKS] = {0};
    for (int rank = 0; rank < run->size; rank++) {
        colors[rank] = draw(&run->shared, 8) ? (int)draw(&run->shared, COLORS) : MUSTER_NO_COLOR;
        keys[rank] = (int)draw(&run->shared, KEYS) - 1;
    }
    members->color = colors[run->rank];
    for (int key = -1; key < KEYS - 1; key++) {
        for (int rank = 0; rank < run->size; rank++) {
            if (colors[rank] == members->color && keys[rank] == key)
                members->ranks[members->size++] = rank;
        }
    }
    muster_group *child = NULL;
    check_ok(run, "split", muster_group_split(run->group, members->color, keys[run->rank], &child));
    CHECK_EQ(child == NULL, members->color == MUSTER_NO_COLOR);
    return child;
}

static muster_group *subgroup(sequence *run, membership *members) {
    for (int rank = 0; rank < run->size; rank++) {
        size_t place = draw(&run->shared, rank + 1);
        members->ranks[rank] = members->ranks[place];
        members->ranks[place] = rank;
    }
    members->size = 1 + (int)draw(&run->shared, run->size);
    muster_group *child = NULL;
    for (int i = 0; i < members->size; i++) {
        if (members->ranks[i] == run->rank)
            check_ok(run, "subgroup",
                     muster_group_subgroup(run->group, members->ranks, members->size, &child));
    }
    return child;
}

/* Returns whether this rank is in the child. */
static bool begin_child(sequence *parent, sequence *child) {
    membership members = {.size = 0};
    uint64_t seed = test_random(&parent->shared);
    muster_group *group =
        draw(&parent->shared, 2) ? split(parent, &members) : subgroup(parent, &members);
    if (!group)
        return false;
    *child = begin_sequence(group, parent->target, seed + members.color);
    snprintf(child->label, sizeof child->label, "%.90s, child after step %d", parent->label,
             parent->steps_taken);
    CHECK_EQ(child->size, members.size);
    CHECK_EQ(members.ranks[child->rank], parent->rank);
    for (int rank = 0; rank < members.size; rank++)
        CHECK_EQ(muster_group_parent_rank(group, rank), members.ranks[rank]);
    return true;
}

/* Now and then a child, and a child of that, work while their parents have steps in flight. */
static void play_round(sequence *top, int steps) {
    sequence children[DEEPEST_CHILD];
    sequence *runs[1 + DEEPEST_CHILD] = {top};
    flight flights[1 + DEEPEST_CHILD] = {0};
    int depth = 0;
    take_off(top, &flights[0], steps);
    while (depth < DEEPEST_CHILD && !top->target->no_children &&
           draw(&runs[depth]->shared, depth ? 3 : 8) == 0 &&
           begin_child(runs[depth], &children[depth])) {
        runs[depth + 1] = &children[depth];
        depth++;
        take_off(runs[depth], &flights[depth], STEPS_ON_A_CHILD);
    }
    for (int level = depth; level >= 0; level--)
        land(runs[level], &flights[level]);
    for (int level = 1; level <= depth; level++)
        check_ok(runs[level], "close", muster_group_close(runs[level]->group));
    for (int level = 0; level <= depth; level++)
        free_flight(top->target, &flights[level]);
}

void model_run_on(muster_group *group, const model_target *target, int steps) {
    model_target complete = target_completed(target);
    int64_t seed = test_knob("TEST_SEED", 1);
    uint64_t mixed = (uint64_t)seed * MODEL_MOST_RANKS + muster_group_size(group);
    sequence run = begin_sequence(group, &complete, test_random(&mixed));
    snprintf(run.label, sizeof run.label, "TEST_SEED=%" PRId64, seed);
    steps = (int)test_knob("TEST_STEPS", steps);
    while (run.steps_taken < steps)
        play_round(&run, 1 + (int)draw(&run.shared, MOST_IN_FLIGHT));
}

static const model_target *job_target;
static int job_steps;

static void be_rank(int rank) {
    (void)rank;
    muster_group *group = job_open(job_target->options);
    model_run_on(group, job_target, job_steps);
    CHECK_OK(muster_group_close(group));
}

void model_run(const model_target *target, int ranks, int steps) {
    /* A hang should end as an error that has the step in it, and only a default run is bounded. */
    setenv("MUSTER_TIMEOUT_MS", "60000", 0);
    if (getenv("TEST_STEPS"))
        test_allow_seconds(0);
    job_target = target;
    job_steps = steps;
    job_run(ranks, be_rank);
}
