/* Fails each of the library's allocations in turn. The linker sends them here, with the frees, so
 * the balance shows a leak in every build. */
#include "base/compiler.h"
#include "group/group.h"
#include "support/job.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *old, size_t bytes);
void __real_free(void *data);
void *__wrap_malloc(size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);
void *__wrap_realloc(void *old, size_t bytes);
char *__wrap_strdup(const char *text);
void __wrap_free(void *data);

static _Atomic int64_t countdown = -1;
static _Atomic int64_t balance;

static bool fails_now(void) {
    return countdown-- == 0;
}

static void *counted(void *data) {
    balance += data != NULL;
    return data;
}

enum { LONG_MAIL = 3000 };
static _Atomic bool refuses_long_mail;

void *__wrap_malloc(size_t bytes) {
    if (refuses_long_mail && bytes >= LONG_MAIL && bytes < LONG_MAIL + 100)
        return NULL;
    return fails_now() ? NULL : counted(__real_malloc(bytes));
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return fails_now() ? NULL : counted(__real_calloc(count, bytes));
}

void *__wrap_realloc(void *old, size_t bytes) {
    if (!old)
        return __wrap_malloc(bytes);
    return fails_now() ? NULL : __real_realloc(old, bytes);
}

char *__wrap_strdup(const char *text) {
    char *copy = __wrap_malloc(strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

void __wrap_free(void *data) {
    balance -= data != NULL;
    __real_free(data);
}

enum { WORKERS = 6 };
static int starved_rank;
static int64_t failing_allocation;

#define STEP(call)                      \
    do {                                \
        muster_status stepped = (call); \
        if (stepped != MUSTER_OK)       \
            return stepped;             \
    } while (0)

static void ignore_end(muster_status status, void *arg) {
    (void)status, (void)arg;
}

static muster_status transfer(muster_group *group, int rank) {
    static int32_t data[3];
    muster_transfer pair[] = {{MUSTER_SEND, data, 1, MUSTER_I32, 1 - rank, 0},
                              {MUSTER_RECV, data + 1, 1, MUSTER_I32, 1 - rank, 0}};
    muster_work *work = NULL;
    data[0] = rank + 1;
    STEP(muster_send(group, data, 1, MUSTER_I32, 1 - rank, MUSTER_CALL(.tag = 1)));
    STEP(muster_batch(group, pair, 2, MUSTER_CALL(.work = &work)));
    muster_work_on_done(work, ignore_end, NULL);
    muster_work_release(work);
    STEP(muster_recv(group, data + 2, 1, MUSTER_I32, 1 - rank, MUSTER_CALL(.tag = 1)));
    STEP(muster_group_flush(group));
    CHECK(data[1] == 2 - rank && data[2] == 2 - rank);
    STEP(muster_all_gather_v(group, data, data + 1, (size_t[]){1, 1}, MUSTER_I32, NULL));
    CHECK(data[1] == 1 && data[2] == 2);
    return MUSTER_OK;
}

static muster_status do_everything(muster_group **groups, int rank) {
    STEP(muster_group_open(MUSTER_OPTIONS(.timeout_ms = 600), &groups[0]));
    STEP(transfer(groups[0], rank));
    STEP(muster_group_split(groups[0], 0, 0, &groups[1]));
    STEP(muster_barrier(groups[1], NULL));
    STEP(muster_group_subgroup(groups[0], (int[]){1, 0}, 2, &groups[2]));
    STEP(muster_barrier(groups[2], NULL));
    STEP(muster_group_shrink(groups[0], 2, &groups[3]));
    STEP(muster_group_grow(groups[3], 2, &groups[4]));
    STEP(muster_barrier(groups[4], NULL));
    return muster_group_dump(groups[4], test_folder());
}

static void starve(int rank) {
    muster_group *groups[5] = {NULL};
    int64_t before = balance;
    countdown = rank == starved_rank ? failing_allocation : -1;
    muster_status status = do_everything(groups, rank);
    CHECK(status == MUSTER_OK || (status >= MUSTER_ERR_TIMEOUT && *muster_last_error()));
    for (size_t i = MU_LENGTH(groups); i-- > 0;)
        muster_group_close(groups[i]);
    if (balance != before)
        FAIL("allocation %d of rank %d failed, and %d leaked", (int)failing_allocation,
             starved_rank, (int)(balance - before));
    if (rank == starved_rank && status == MUSTER_OK && countdown >= 0)
        *(bool *)job_shared() = true;
}

static _Noreturn void starve_every_nth(int first) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    failing_allocation = first;
    for (bool survived = false; !survived; failing_allocation += WORKERS) {
        job_run(2, starve);
        survived = *(bool *)job_shared();
    }
    CHECK(failing_allocation > 100);
    _exit(EXIT_SUCCESS);
}

/* Many of the runs wait for a deadline, so several go at once. */
static void starve_each_allocation(int rank) {
    int status = 0;
    setenv("MUSTER_LOG", "off", 1);
    starved_rank = rank;
    for (int worker = 0; worker < WORKERS; worker++) {
        if (fork() == 0)
            starve_every_nth(worker);
    }
    for (int worker = 0; worker < WORKERS; worker++)
        CHECK(wait(&status) > 0 && status == 0);
}

TEST(on_the_rank_that_hosts_the_store) {
    starve_each_allocation(0);
}

TEST(on_another_rank) {
    starve_each_allocation(1);
}

/* Rank 1 is stopped while both are sent, so that it reads them in one go. */
RANKS_TEST(a_message_is_not_taken_for_an_earlier_one_that_was_lost, 2) {
    static char data[LONG_MAIL];
    muster_group *group = job_open(NULL);
    refuses_long_mail = rank == 1;
    job_sync();
    if (rank == 0) {
        kill(job_pid(1), SIGSTOP);
        test_sleep_ms(50);
        CHECK_OK(mu_health_broadcast(group->health, NULL, 2, MU_KEY_FIRST_FREE, data, LONG_MAIL));
        CHECK_OK(mu_health_broadcast(group->health, NULL, 2, MU_KEY_FIRST_FREE, data, 1));
        kill(job_pid(1), SIGCONT);
    } else {
        CHECK_STATUS(mu_health_broadcast(group->health, NULL, 2, MU_KEY_FIRST_FREE, data, 1),
                     MUSTER_ERR_SYSTEM);
    }
    job_sync();
    muster_group_close(group);
}
