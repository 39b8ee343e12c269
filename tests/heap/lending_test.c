/* Buffers from muster_alloc give the same results, and are read in place. */
#include "group/group.h"
#include "host/heap/heap.h"
#include "model/model.h"
#include "support/job.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static void *from_heap(size_t bytes) {
    void *data = NULL;
    CHECK_OK(muster_alloc(bytes, &data));
    return data;
}

static void *from_either(size_t bytes) {
    static uint64_t random;
    random = random ? random : (uint64_t)getpid();
    return test_random(&random) % 4 ? from_heap(bytes) : test_alloc(bytes);
}

static void release(void *data) {
    (mu_heap_offset(data, 1) == MU_NOT_IN_HEAP ? free : muster_free)(data);
}

static void copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

/* Data is staged until the peers have mapped the heaps. */
static muster_group *open_lending(void) {
    enum { COUNT = 65536 };
    setenv("MUSTER_READ_IN_PLACE", "always", 1);
    muster_group *group = job_open(NULL);
    int32_t *data = from_heap(COUNT * sizeof *data);
    while (mu_host_reads_in_place(group->host) == 0)
        CHECK_OK(muster_all_reduce(group, data, data, COUNT, MUSTER_I32, MUSTER_SUM, NULL));
    muster_free(data);
    return group;
}

static model_target target = {
    .release = release, .upload = copy, .download = copy, .no_children = true};

static void follow_model(int rank) {
    (void)rank;
    muster_group *group = open_lending();
    model_run_on(group, &target, 400 / job_size());
    model_check_same_bits(group, &target);
    CHECK(mu_host_reads_in_place(group->host) > 1);
    CHECK_OK(muster_group_close(group));
}

TEST(random_sequences_match_the_model) {
    target.allocate = from_heap;
    job_run(2, follow_model);
    job_run(5, follow_model);
}

TEST(and_so_they_do_with_other_memory_mixed_in) {
    target.allocate = from_either;
    job_run(3, follow_model);
}

#define CHECK_LENT(group, call)                                      \
    do {                                                             \
        uint64_t before = mu_host_reads_in_place((group)->host);     \
        CHECK_OK(call);                                              \
        CHECK_EQ(mu_host_reads_in_place((group)->host), before + 1); \
    } while (0)

RANKS_TEST(every_kind_reads_in_place, 3) {
    enum { COUNT = 300000 };
    const size_t counts[] = {COUNT, COUNT, COUNT};
    muster_group *group = open_lending();
    int32_t *in = from_heap(3 * sizeof *in * COUNT), *out = test_alloc(3 * sizeof *out * COUNT);
    for (int i = 0; i < 3 * COUNT; i++)
        in[i] = i << rank;
    CHECK_LENT(group, muster_all_gather(group, in, out, COUNT, MUSTER_I32, NULL));
    CHECK_LENT(group, muster_gather(group, in, out, COUNT, MUSTER_I32, 1, NULL));
    CHECK_LENT(group, muster_scatter(group, in, out, COUNT, MUSTER_I32, 1, NULL));
    CHECK_LENT(group, muster_all_to_all(group, in, out, COUNT, MUSTER_I32, NULL));
    CHECK_LENT(group, muster_all_to_all_v(group, in, counts, out, counts, MUSTER_I32, NULL));
    CHECK_LENT(group, muster_reduce(group, in, out, COUNT, MUSTER_I32, MUSTER_SUM, 2, NULL));
    CHECK_LENT(group, muster_reduce_scatter(group, in, out, COUNT, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_LENT(group, muster_scan(group, in, out, COUNT, MUSTER_I32, MUSTER_SUM, NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK_EQ(out[i], i * ((2 << rank) - 1));
    CHECK_LENT(group, muster_broadcast(group, rank ? out : in, COUNT, MUSTER_I32, 0, NULL));
    if (rank == 0)
        CHECK_OK(muster_send(group, in, COUNT, MUSTER_I32, 1, NULL));
    if (rank == 1)
        CHECK_LENT(group, muster_recv(group, out, COUNT, MUSTER_I32, 0, NULL));
    CHECK_OK(muster_group_close(group));
    while (test_count_threads("muster-heap") > 0)
        test_sleep_ms(1);
    muster_free(in);
    free(out);
}

/* ---- Buffers that go away ---- */

enum { BYTES = 2 << 20 };
static enum { FREES, ABORTS_AND_OVERWRITES, DIES } ending;
static enum { SEND, BROADCAST, ALL_REDUCE } kind;
static char *trap;

static muster_status post(muster_group *group, int rank, char *data, muster_work **work) {
    const muster_call *call = MUSTER_CALL(.work = work);
    if (kind == ALL_REDUCE)
        return muster_all_reduce(group, data, rank ? trap : data, BYTES, MUSTER_U8, MUSTER_BOR,
                                 call);
    if (kind == BROADCAST)
        return muster_broadcast(group, rank ? trap : data, BYTES, MUSTER_U8, 0, call);
    return rank ? muster_recv(group, trap, BYTES, MUSTER_U8, 0, call)
                : muster_send(group, data, BYTES, MUSTER_U8, 1, call);
}

/* Stops the reader near the end of its last copy, until the owner has taken the buffer back. */
static void wait_for_owner(int signal_number) {
    (void)signal_number;
    _Atomic int *stage = job_shared();
    for (*stage = 1; *stage != 2;)
        usleep(1000);
    mprotect(trap, BYTES, PROT_READ | PROT_WRITE);
}

static void read_and_fail(muster_group *group, char *data) {
    trap = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(trap != MAP_FAILED && mprotect(trap + BYTES - 65536, 65536, PROT_NONE) == 0);
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = wait_for_owner}, NULL) == 0);
    muster_status status = post(group, 1, data, NULL);
    /* What a dead rank has left is still what it passed. */
    CHECK(status != MUSTER_OK || (ending == DIES && test_holds(trap, BYTES, 7)));
    CHECK(muster_barrier(group, NULL) != MUSTER_OK);
    CHECK_TEXT(muster_last_error(),
               ending == FREES ? "rank 0 freed a buffer of its pending" : "rank 0");
}

static void take_buffer_back(int rank) {
    muster_group *group = open_lending();
    _Atomic int *stage = job_shared();
    muster_work *work = NULL;
    char *data = from_heap(BYTES);
    if (rank == 1) {
        read_and_fail(group, data);
    } else {
        test_fill(data, BYTES, 7);
        CHECK_OK(post(group, 0, data, &work));
        while (*stage != 1)
            test_sleep_ms(1);
        if (ending == FREES) {
            muster_free(data);
        } else if (ending == ABORTS_AND_OVERWRITES) {
            CHECK_OK(muster_group_abort(group, NULL));
            memset(data, 0, BYTES);
        }
        *stage = 2;
        if (ending == DIES)
            job_raise(SIGKILL);
        CHECK_STATUS(muster_work_wait(work, MUSTER_FOREVER), MUSTER_ERR_ABORTED);
    }
    muster_work_release(work);
    muster_group_close(group);
}

TEST(a_buffer_that_is_taken_back_in_mid_read_gives_no_wrong_success) {
    for (kind = SEND; kind <= ALL_REDUCE; kind++) {
        for (ending = FREES; ending <= DIES; ending++)
            job_run(2, take_buffer_back);
    }
}

/* ---- The memory itself ---- */

TEST(a_forked_child_cannot_change_or_free_the_parents_memory) {
    char *data = from_heap(BYTES);
    test_fill(data, BYTES, 1);
    pid_t child = fork();
    if (child == 0) {
        CHECK(test_holds(data, BYTES, 1));
        test_fill(data, BYTES, 2);
        muster_free(data);
        test_fill(from_heap(BYTES), BYTES, 3);
        _exit(!test_holds(data, BYTES, 2));
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(test_holds(data, BYTES, 1));
}

TEST(freed_memory_comes_back_zeroed_and_bad_calls_do_no_harm) {
    void *none = &none;
    char *data = from_heap(5000);
    char *neighbour = from_heap(0);
    setenv("MUSTER_LOG", "off", 1);
    memset(data, 1, 5000);
    *neighbour = 2;
    muster_free(data + 4096);
    muster_free(none);
    muster_free(NULL);
    CHECK_EQ(data[4999], 1);
    muster_free(data);
    muster_free(data);
    CHECK(from_heap(5000) == data && data[4999] == 0 && *neighbour == 2);
    CHECK_ERROR(muster_alloc(SIZE_MAX, &none), MUSTER_ERR_SYSTEM, "cannot allocate");
    CHECK(!none);
    CHECK_STATUS(muster_alloc(1, NULL), MUSTER_ERR_INVALID);
}

TEST(the_heap_fits_a_limit_on_the_size_of_files) {
    void *data = NULL;
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100 << 20, 100 << 20}) == 0);
    CHECK_OK(muster_alloc(BYTES, &data));
    CHECK_ERROR(muster_alloc(64 << 20, &data), MUSTER_ERR_SYSTEM, "has no such room");
}
