/* One group lives through lap after lap of calls, children and failures, and the process must hold
 * no more at the end than it did after the warm-up. TEST_SECONDS=600 makes it a soak. */
#include "base/clock.h"
#include "base/compiler.h"
#include "soak/usage.h"
#include "support/job.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 4, LARGE = 100000, FEWEST_LAPS = 4, REPORTS = 10 };
/* Pools keep what the busiest moment needed, and the C library its arenas and threads' stacks. */
static const usage slack = {.heap_kib = 512, .resident_kib = 16384, .mappings = 48};

static int32_t mine[LARGE], theirs[LARGE];

static void reduce(muster_group *group, size_t count) {
    for (size_t i = 0; i < count; i++)
        mine[i] = (int32_t)i;
    CHECK_OK(muster_all_reduce(group, mine, theirs, count, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(theirs[count - 1], (count - 1) * muster_group_size(group));
}

static void note_done(muster_status status, void *done) {
    CHECK_OK(status);
    *(_Atomic bool *)done = true;
}

static void pass_on(muster_group *group, size_t count, int tag) {
    int rank = muster_group_rank(group);
    muster_transfer ring[] = {{MUSTER_SEND, mine, count, MUSTER_I32, (rank + 1) % SIZE, tag},
                              {MUSTER_RECV, theirs, count, MUSTER_I32, MUSTER_ANY_RANK, tag}};
    muster_work *work = NULL;
    _Atomic bool done = false;
    mine[count - 1] = tag;
    CHECK_OK(muster_batch(group, ring, MU_LENGTH(ring), MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_work_on_done(work, note_done, &done));
    CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    muster_work_release(work);
    while (!done)
        mu_sleep_until(mu_now() + 20 * MU_US);
    CHECK_EQ(theirs[count - 1], tag);
}

static void make_calls(muster_group *group, int rounds) {
    static const size_t counts[SIZE] = {3, 0, 5000, 1};
    for (int round = 0; round < rounds; round++) {
        reduce(group, round % 8 ? 1 + round : LARGE);
        pass_on(group, round % 8 ? 1 + round : LARGE, round);
        CHECK_OK(muster_all_gather_v(group, mine, theirs, counts, MUSTER_I32, NULL));
        CHECK_STATUS(muster_broadcast(group, mine, 1, MUSTER_I32, SIZE, NULL), MUSTER_ERR_INVALID);
    }
}

static void use_and_close(muster_group *group) {
    reduce(group, LARGE);
    CHECK_OK(muster_group_close(group));
}

static void make_children(muster_group *group, int rank) {
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(group, rank % 2, 0, &child));
    use_and_close(child);
    CHECK_OK(muster_group_subgroup(group, (int[]){rank & ~1, rank | 1}, 2, &child));
    use_and_close(child);
}

/* It breaks with a handle and a message pending. */
static void break_and_recover(int rank) {
    muster_group *broken = job_open(MUSTER_OPTIONS(.name = "doomed")), *survivors = NULL;
    muster_work *work = NULL;
    CHECK_OK(muster_recv(broken, theirs, 1, MUSTER_I32, 0, MUSTER_CALL(.work = &work, .tag = 1)));
    CHECK_OK(muster_send(broken, mine, 1, MUSTER_I32, (rank + 1) % SIZE, NULL));
    job_sync();
    if (rank == 1)
        CHECK_OK(muster_group_abort(broken, "soak"));
    CHECK_STATUS(muster_work_wait(work, MUSTER_FOREVER), MUSTER_ERR_ABORTED);
    CHECK_OK(muster_group_shrink(broken, SIZE, &survivors));
    CHECK_STATUS(muster_group_close(broken), MUSTER_ERR_ABORTED);
    muster_work_release(work);
    use_and_close(survivors);
}

/* Returns how many laps it took rank 0 to reach the time. */
static int64_t run_laps(muster_group *group, int64_t fewest, int64_t ns) {
    int64_t laps = 0, until = mu_now() + ns;
    for (int32_t more = true; more;) {
        make_calls(group, ns > 0 ? 100 : 9);
        make_children(group, muster_group_rank(group));
        CHECK_OK(muster_group_dump(group, test_folder()));
        break_and_recover(muster_group_rank(group));
        more = ++laps < fewest || mu_now() < until;
        CHECK_OK(muster_broadcast(group, &more, 1, MUSTER_I32, 0, NULL));
    }
    return laps;
}

static bool is_flat(usage before, usage now) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    /* Their allocators hold on to freed memory. LeakSanitizer looks for leaks at exit. */
    now = (usage){.descriptors = now.descriptors, .threads = now.threads};
#endif
    return now.heap_kib <= before.heap_kib + slack.heap_kib &&
           now.resident_kib <= before.resident_kib + slack.resident_kib &&
           now.mappings <= before.mappings + slack.mappings &&
           now.descriptors <= before.descriptors && now.threads <= before.threads;
}

static void soak(int rank) {
    int64_t span = test_knob("TEST_SECONDS", 0) * MU_SECOND / REPORTS;
    muster_group *group = job_open(NULL);
    int64_t laps = run_laps(group, FEWEST_LAPS, span);
    usage before = usage_now();
    usage_print(rank, laps, before);
    job_sync();
    for (int report = 1; report < (span > 0 ? REPORTS : 2); report++) {
        laps += run_laps(group, 2 * FEWEST_LAPS, span);
        /* A thread that has been joined can stay listed for a moment. */
        for (int tries = 0; tries < 500 && !is_flat(before, usage_now()); tries++)
            test_sleep_ms(10);
        usage now = usage_now();
        usage_print(rank, laps, now);
        CHECK(is_flat(before, now));
        job_sync();
    }
    CHECK_OK(muster_group_close(group));
}

TEST(nothing_grows) {
    test_allow_seconds(120 + 2 * test_knob("TEST_SECONDS", 0));
    job_run(SIZE, soak);
}
