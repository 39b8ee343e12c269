#include "chaos/chaos.h"

#include "base/clock.h"
#include "base/compiler.h"
#include "support/job.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_RANKS = 8, MOST_COUNT = 1 << 16, STEPS = 8, MOST_SHRINKS = 4 };
typedef enum stage { OPEN, WORK, SPLIT, SHRINK, CLOSE, STAGES } stage;
typedef enum fault { KILL, FREEZE, ABORT, FAULTS } fault;

typedef struct plan {
    uint64_t seed;
    int size;
    int victim;
    fault fault;
    stage stage;
    int64_t delay_ns;
} plan;

/* What the ranks tell the test, outside muster. */
typedef struct findings {
    _Atomic bool struck;
    _Atomic uint64_t members[MOST_SHRINKS]; /* as bits, for each shrink in turn */
} findings;

/* A group, and what its ranks were called in the first one. */
typedef struct team {
    muster_group *group;
    int first_ranks[MOST_RANKS];
} team;

static const chaos_target *target;
static plan run;
static int own_rank;
static uint32_t *in, *out, *staging;
static pthread_t striker;
static bool striker_started;
static pthread_mutex_t abort_lock = PTHREAD_MUTEX_INITIALIZER;
static muster_group *abortable;

static findings *found(void) {
    return job_shared();
}

#define EXPECT(condition, ...) ((condition) ? (void)0 : (describe_run(), FAIL(__VA_ARGS__)))

static void describe_run(void) {
    static const char *const faults[] = {"killed", "frozen", "aborting"};
    static const char *const stages[] = {"open", "work", "split", "shrink", "close"};
    fprintf(stderr, "TEST_SEED=%" PRIu64 ": rank %d of %d %s %" PRId64 " us into %s\n", run.seed,
            run.victim, run.size, faults[run.fault], run.delay_ns / MU_US, stages[run.stage]);
}

/* ---- The fault ---- */

static void *strike(void *unused) {
    mu_sleep_until(mu_now() + run.delay_ns);
    found()->struck = true;
    if (run.fault != ABORT) {
        job_raise(run.fault == KILL ? SIGKILL : SIGSTOP);
        return unused;
    }
    pthread_mutex_lock(&abort_lock);
    if (abortable)
        CHECK_OK(muster_group_abort(abortable, "chaos"));
    pthread_mutex_unlock(&abort_lock);
    return unused;
}

static void enter(stage next) {
    if (own_rank != run.victim || next != run.stage || striker_started)
        return;
    striker_started = true;
    CHECK(!pthread_create(&striker, NULL, strike, NULL));
}

static void expose(muster_group *group) {
    pthread_mutex_lock(&abort_lock);
    abortable = group;
    pthread_mutex_unlock(&abort_lock);
}

/* ---- Judging errors ---- */

/* The victim is "rank N" with the N that it has in the group that failed. */
/* By its rank in the group. In a split, the last two match that within "(group rank N...)". */
static bool names_victim(const team *failed, const char *error) {
    static const char *const sequels[] = {
        " (host", " aborted",           " died",  " never", " of ",
        " hosts", ", which is to host", ", host", ")"};
    for (int rank = 0; rank < muster_group_size(failed->group); rank++) {
        for (size_t i = 0; i < MU_LENGTH(sequels) && failed->first_ranks[rank] == run.victim; i++) {
            char name[64];
            snprintf(name, sizeof name, "rank %d%s", rank, sequels[i]);
            if (strstr(error, name))
                return true;
        }
    }
    return false;
}

/* A rank that leaves a broken group leaves its other groups too, which is no false blame. */
static bool is_knock_on(const char *error) {
    return strstr(error, "closed the group") != NULL;
}

static bool passed(const team *by, muster_status status, bool knock_on_is_possible) {
    const char *error = muster_last_error();
    if (status == MUSTER_OK)
        return true;
    if (test_knob("TEST_VERBOSE", 0))
        fprintf(stderr, "  rank %d: %s\n", own_rank, error);
    EXPECT(found()->struck, "an error before the fault: %s", error);
    EXPECT(status >= MUSTER_ERR_TIMEOUT && status <= MUSTER_ERR_RENDEZVOUS, "%s: %s",
           muster_status_name(status), error);
    EXPECT(names_victim(by, error) || (knock_on_is_possible && is_knock_on(error)),
           "the victim is not named: %s", error);
    return false;
}

/* ---- The job ---- */

static uint32_t value_of(int rank, size_t index, uint64_t salt) {
    return (uint32_t)(salt + index * 2654435761U) * (rank + 1);
}

static void put(uint32_t *buffer, size_t count, int rank, uint64_t salt) {
    for (size_t i = 0; i < count; i++)
        (target->upload ? staging : buffer)[i] = value_of(rank, i, salt);
    if (target->upload)
        target->upload(buffer, staging, count * sizeof *buffer);
}

typedef enum work { SUM, BROADCAST, GATHER, EXCHANGE, RING, BARRIER, WORKS } work;

static muster_status post(muster_group *group, work kind, size_t count, const muster_call *call) {
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    muster_transfer ring[] = {{MUSTER_SEND, in, count, MUSTER_U32, (rank + 1) % size, 0},
                              {MUSTER_RECV, out, count, MUSTER_U32, (rank + size - 1) % size, 0}};
    switch (kind) {
    case SUM:
        return muster_all_reduce(group, in, out, count, MUSTER_U32, MUSTER_SUM, call);
    case BROADCAST:
        return muster_broadcast(group, out, count, MUSTER_U32, size - 1, call);
    case GATHER:
        return muster_all_gather(group, in, out, count, MUSTER_U32, call);
    case EXCHANGE:
        return muster_all_to_all(group, in, out, count, MUSTER_U32, call);
    case RING:
        return muster_batch(group, ring, MU_LENGTH(ring), call);
    default:
        return muster_barrier(group, call);
    }
}

static uint32_t expected_at(muster_group *group, work kind, size_t count, size_t i, uint64_t salt) {
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    switch (kind) {
    case SUM:
        return value_of(0, i, salt) * (uint32_t)(size * (size + 1) / 2);
    case BROADCAST:
        return value_of(size - 1, i, ~salt);
    case GATHER:
        return value_of((int)(i / count), i % count, salt);
    case EXCHANGE:
        return value_of((int)(i / count), rank * count + i % count, salt);
    default:
        return value_of((rank + size - 1) % size, i, salt);
    }
}

static muster_status take_step(muster_group *group, uint64_t salt) {
    work kind = salt % WORKS;
    size_t count = kind == BARRIER ? 0 : 1 + (salt >> 8) % (salt & 128 ? MOST_COUNT : 16);
    size_t all = count * muster_group_size(group);
    size_t written = kind == GATHER || kind == EXCHANGE ? all : count;
    muster_work *handle = NULL;
    put(in, all, muster_group_rank(group), salt);
    put(out, all, muster_group_rank(group), ~salt);
    muster_status status =
        post(group, kind, count, salt & 64 ? MUSTER_CALL(.work = &handle) : NULL);
    if (status == MUSTER_OK && (handle || target->device))
        status = handle ? muster_work_wait(handle, MUSTER_FOREVER) : muster_group_flush(group);
    muster_work_release(handle);
    if (status == MUSTER_OK && target->download)
        target->download(staging, out, written * sizeof *out);
    for (size_t i = 0; i < written && status == MUSTER_OK; i++)
        EXPECT((target->download ? staging : out)[i] == expected_at(group, kind, count, i, salt),
               "MUSTER_OK over wrong data: work %d, element %zu", kind, i);
    return status;
}

static bool compute(const team *on, uint64_t seed, bool knock_on_is_possible) {
    bool well = true;
    for (int step = 0; step < STEPS && well; step++)
        well = passed(on, take_step(on->group, test_random(&seed)), knock_on_is_possible);
    return well;
}

static team child_of(const team *parent, muster_group *child) {
    team young = {child, {0}};
    for (int rank = 0; rank < muster_group_size(child); rank++)
        young.first_ranks[rank] = parent->first_ranks[muster_group_parent_rank(child, rank)];
    return young;
}

static void compute_in_halves(const team *whole) {
    muster_group *half = NULL;
    if (!passed(whole, muster_group_split(whole->group, own_rank % 2, -own_rank, &half), false))
        return;
    team young = child_of(whole, half);
    /* A half on a GPU is split from the whole, and passes on the whole's error if that fails. */
    if (target->device && muster_group_ready(half, MUSTER_FOREVER) != MUSTER_OK)
        EXPECT(found()->struck, "an error before the fault: %s", muster_last_error());
    else
        compute(&young, run.seed + 1, true);
    muster_group_close(half);
}

static void check_agreement(const team *survivors, int shrinks) {
    uint64_t members = 0;
    uint64_t first = 0;
    for (int rank = 0; rank < muster_group_size(survivors->group); rank++)
        members |= UINT64_C(1) << survivors->first_ranks[rank];
    EXPECT(atomic_compare_exchange_strong(&found()->members[shrinks], &first, members) ||
               first == members,
           "shrink %d gave members %" PRIx64 " and %" PRIx64, shrinks, first, members);
    EXPECT(run.stage == OPEN || shrinks > 0 ||
               (members | UINT64_C(1) << run.victim) == (UINT64_C(1) << run.size) - 1,
           "a survivor was left out of %" PRIx64, members);
}

/* Shrinks until the result works. */
static void recover(team *current) {
    for (int shrinks = 0; shrinks < MOST_SHRINKS; shrinks++) {
        muster_group *group = NULL;
        muster_status status = muster_group_shrink(current->group, 1, &group);
        if (status == MUSTER_ERR_RENDEZVOUS && run.stage == OPEN)
            return; /* the ranks never met */
        EXPECT(status == MUSTER_OK, "%s", muster_last_error());
        team survivors = child_of(current, group);
        check_agreement(&survivors, shrinks);
        expose(group);
        muster_group_close(current->group);
        *current = survivors;
        if (compute(current, run.seed + 2 + shrinks, run.stage == OPEN))
            return;
    }
    EXPECT(false, "%d shrinks gave no working group", MOST_SHRINKS);
}

static void prepare(int rank) {
    size_t bytes = (size_t)MOST_COUNT * MOST_RANKS * sizeof *in;
    own_rank = rank;
    if (target->start)
        target->start(rank);
    in = (target->allocate ? target->allocate : test_alloc)(bytes);
    out = (target->allocate ? target->allocate : test_alloc)(bytes);
    staging = test_alloc(bytes);
    job_sync();
}

static void be_rank(int rank) {
    team current = {NULL, {0, 1, 2, 3, 4, 5, 6, 7}};
    /* A rank that goes before the others know of it is found missing only at the deadline. */
    int64_t timeout_ms = run.stage == OPEN ? 3 * test_knob("MUSTER_LIVENESS_MS", 0) : 60000;
    prepare(rank);
    enter(OPEN);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = target->device, .timeout_ms = timeout_ms),
                               &current.group));
    expose(current.group);
    bool well = passed(&current, muster_group_ready(current.group, MUSTER_FOREVER), false);
    enter(WORK);
    well = well && compute(&current, run.seed, false);
    enter(SPLIT);
    if (well)
        compute_in_halves(&current);
    enter(SHRINK);
    recover(&current);
    enter(CLOSE);
    expose(NULL);
    muster_group_close(current.group);
    if (striker_started)
        pthread_join(striker, NULL);
}

static plan draw_plan(uint64_t seed) {
    uint64_t state = seed;
    int most_ranks = target->most_ranks ? target->most_ranks : 5;
    int64_t longest_ns = (target->longest_stage_us ? target->longest_stage_us : 3000) * MU_US;
    plan drawn = {.seed = seed, .size = 2 + (int)(test_random(&state) % (most_ranks - 1))};
    drawn.victim = (int)(test_random(&state) % drawn.size);
    drawn.fault = test_random(&state) % FAULTS;
    drawn.stage = test_random(&state) % STAGES;
    drawn.delay_ns = (int64_t)(test_random(&state) % longest_ns) >> test_random(&state) % 4;
    return drawn;
}

void chaos_run(const chaos_target *chosen, int runs) {
    char liveness[24];
    uint64_t first_seed = test_knob("TEST_SEED", 1);
    target = chosen;
    snprintf(liveness, sizeof liveness, "%" PRId64,
             target->liveness_ms ? target->liveness_ms : 1000);
    setenv("MUSTER_LIVENESS_MS", liveness, 1);
    setenv("MUSTER_LOG", "off", 0);
    for (int64_t i = 0; i < test_knob("TEST_RUNS", runs); i++) {
        run = draw_plan(first_seed + i);
        test_allow_seconds(120);
        if (test_knob("TEST_VERBOSE", 0))
            describe_run();
        job_run(run.size, be_rank);
    }
}
