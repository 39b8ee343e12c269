/* The threads that groups share. */
#include "base/clock.h"
#include "base/pool.h"
#include "soak/usage.h"
#include "support/test.h"

#include <sys/wait.h>
#include <unistd.h>

typedef struct probe {
    mu_job job;
    _Atomic int started;
    _Atomic int running;
    _Atomic bool blocks;
} probe;

static void run_probe(void *arg) {
    probe *self = arg;
    CHECK_EQ(++self->running, 1);
    self->started++;
    while (self->blocks)
        test_sleep_ms(1);
    CHECK(mu_job_wait(&self->job, MU_NEVER));
    self->running--;
}

static void start_probe(probe *self, bool blocks) {
    self->job = (mu_job){.kind = MU_THREAD_WORKER, .run = run_probe, .arg = self};
    self->blocks = blocks;
    CHECK(mu_job_schedule(&self->job));
    while (!self->started)
        test_sleep_ms(1);
}

static void finish_probe(probe *self) {
    self->blocks = false;
    CHECK(mu_job_wait(&self->job, MU_NEVER));
}

static void await_threads(int64_t count) {
    while (usage_now().threads != count)
        test_sleep_ms(1);
}

TEST(stuck_jobs_delay_no_other_and_their_threads_end_afterwards) {
    static probe probes[20];
    mu_pool_enter();
    CHECK_OK(mu_pool_prepare(MU_THREAD_WORKER));
    int64_t with_one = usage_now().threads;
    for (size_t i = 0; i < MU_LENGTH(probes); i++)
        start_probe(&probes[i], true);
    CHECK(!mu_job_wait(&probes[0].job, mu_deadline_in(1)));
    for (size_t i = 0; i < MU_LENGTH(probes); i++)
        finish_probe(&probes[i]);
    await_threads(with_one);
    mu_pool_leave();
    await_threads(with_one - 1);
}

TEST(a_job_that_is_scheduled_while_it_runs_runs_once_more) {
    static probe again;
    mu_pool_enter();
    start_probe(&again, true);
    for (int i = 0; i < 5; i++)
        CHECK(mu_job_schedule(&again.job));
    finish_probe(&again);
    CHECK_EQ(again.started, 2);
    mu_pool_leave();
}

static _Atomic bool destroyed;

static void note_destroyed(mu_refcount *references) {
    CHECK_EQ(references->count, 0);
    destroyed = true;
}

TEST(a_job_keeps_its_owner_until_it_has_run) {
    static mu_refcount owner = {1, note_destroyed};
    static probe owned = {{.run = run_probe, .arg = &owned, .owner = &owner}, .blocks = true};
    mu_pool_enter();
    CHECK(mu_job_schedule(&owned.job));
    mu_refcount_release(&owner);
    CHECK(!destroyed);
    owned.blocks = false;
    while (!destroyed)
        test_sleep_ms(1);
    CHECK_EQ(owned.started, 1);
    mu_pool_leave();
}

TEST(a_forked_child_starts_threads_of_its_own) {
#ifdef __SANITIZE_THREAD__
    test_skip("ThreadSanitizer allows no new thread after such a fork");
#endif
    static probe in_parent, in_child;
    int status = 0;
    mu_pool_enter();
    start_probe(&in_parent, false);
    finish_probe(&in_parent);
    pid_t child = fork();
    if (child == 0) {
        start_probe(&in_child, false);
        finish_probe(&in_child);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    mu_pool_leave();
}
