/* Faults that only the stand-ins can produce.
 *
 * Each place in muster that calls CUDA, NCCL or calloc has its first call fail, once for each of
 * the functions that lead to it. TEST_EVERY_CALL=1 has its later calls fail as well. */
#include "harness.h"

#include "base/hash.h"

#include <dirent.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct scene {
    muster_group *group;
    int rank;
    int32_t *numbers;
    mu_stream *stream;
} scene;

enum { MOST_PLACES = 400, MOST_POLLS = 6, FRAMES_OF_A_PLACE = 3 };

typedef struct place {
    uint64_t hash;
    int count;
    char name[36];
} place;

/* How often rank 0 calls from each place, and whether a call has been made to fail. */
typedef struct tally {
    place places[MOST_PLACES];
    _Atomic bool failed;
} tally;

/* These tests count threads themselves, and one leaves its group open. */
const char *__tsan_default_options(void);

const char *__tsan_default_options(void) {
    return "report_thread_leaks=0";
}

static uint64_t doomed_place;
static int doomed_turn;
/* The test's own calls to the driver are not the subject. */
static _Thread_local bool sparing;

/* The linker's bounds of this program's code, which has muster's but not the stand-ins'. */
extern char __executable_start[], etext[];

static MU_ALWAYS_INLINE uint64_t hash_place(const char *call) {
    void *frames[16];
    int depth = backtrace(frames, MU_LENGTH(frames));
    uint64_t hash = mu_hash_bytes(0, call, strlen(call));
    /* The first in this program is is_doomed. */
    for (int at = 0, taken = 0; at < depth && taken < FRAMES_OF_A_PLACE; at++) {
        if ((char *)frames[at] < __executable_start || (char *)frames[at] >= etext)
            continue;
        hash = mu_hash_word(hash, (uintptr_t)frames[at]);
        taken++;
    }
    return hash;
}

static bool is_doomed(const char *call) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (sparing)
        return false;
    uint64_t hash = hash_place(call);
    tally *seen = job_shared();
    place *here = seen->places;
    pthread_mutex_lock(&lock);
    while (here->count > 0 && here->hash != hash)
        here++;
    CHECK(here + 1 < seen->places + MOST_PLACES);
    here->hash = hash;
    snprintf(here->name, sizeof here->name, "%s", call);
    bool doomed = ++here->count == doomed_turn && hash == doomed_place;
    if (doomed)
        seen->failed = true;
    pthread_mutex_unlock(&lock);
    return doomed;
}

/* This program has its own build of the GPU backend, whose allocations come here. */
void *fallible_calloc(size_t count, size_t bytes);

void *fallible_calloc(size_t count, size_t bytes) {
    return controls && controls->fails && is_doomed("calloc") ? NULL : calloc(count, bytes);
}

static void check_number(const scene *s, int index, int32_t expected) {
    sparing = true;
    CHECK_EQ(gpu_read_number(s->numbers + index), expected);
    sparing = false;
}

static muster_status exchange(const scene *s) {
    muster_work *work = NULL;
    muster_transfer batch[] = {{MUSTER_SEND, s->numbers, 1, MUSTER_I32, 1 - s->rank, 0},
                               {MUSTER_RECV, s->numbers + 1, 1, MUSTER_I32, 1 - s->rank, 0},
                               {MUSTER_SEND, s->numbers, 1, MUSTER_I32, s->rank, 0},
                               {MUSTER_RECV, s->numbers + 2, 1, MUSTER_I32, s->rank, 0}};
    MU_TRY(muster_batch(s->group, batch, MU_LENGTH(batch), MUSTER_CALL(.work = &work)));
    muster_status status = muster_work_wait_stream(work, NULL);
    muster_status waited = gpu_finish(work);
    MU_TRY(status);
    MU_TRY(waited);
    check_number(s, 1, 2 - s->rank);
    check_number(s, 2, 1 + s->rank);
    return MUSTER_OK;
}

static muster_status collect(const scene *s) {
    int32_t *n = s->numbers;
    MU_TRY(muster_buffer_register(s->group, n, sizeof *n));
    for (int round = 0; round < 2; round++)
        MU_TRY(muster_all_reduce(s->group, n, n + 1, 1, MUSTER_I32, MUSTER_SUM, NULL));
    MU_TRY(muster_buffer_deregister(s->group, n));
    MU_TRY(muster_reduce(s->group, n, n + 2, 1, MUSTER_I32, MUSTER_SUM, 0, NULL));
    MU_TRY(muster_broadcast(s->group, n + 2, 1, MUSTER_I32, 0, NULL));
    MU_TRY(muster_all_to_all(s->group, n + 1, n + 1, 1, MUSTER_I32, NULL));
    MU_TRY(muster_reduce_scatter(s->group, n + 1, n + 3, 1, MUSTER_I32, MUSTER_SUM, NULL));
    MU_TRY(muster_all_gather(s->group, n + 3, n + 1, 1, MUSTER_I32, NULL));
    MU_TRY(muster_group_flush(s->group));
    check_number(s, 2, 6);
    return MUSTER_OK;
}

static muster_status capture(const scene *s) {
    mu_cuda_graph *graph = NULL;
    sparing = true;
    CU(cuStreamBeginCapture_v2, s->stream, MU_CUDA_CAPTURE_MODE_RELAXED);
    sparing = false;
    muster_status status = muster_barrier(s->group, MUSTER_CALL(.stream = s->stream));
    sparing = true;
    if (driver.cuStreamEndCapture(s->stream, &graph) == MU_CUDA_SUCCESS)
        CU(cuGraphDestroy, graph);
    sparing = false;
    return status;
}

static muster_status split(const scene *s) {
    muster_group *child = NULL;
    MU_TRY(muster_group_split(s->group, 0, 0, &child));
    muster_status status = muster_group_ready(child, MUSTER_FOREVER);
    muster_status closed = muster_group_close(child);
    return status != MUSTER_OK ? status : closed;
}

static muster_status do_everything(const scene *s) {
    MU_TRY(muster_group_ready(s->group, MUSTER_FOREVER));
    MU_TRY(exchange(s));
    MU_TRY(collect(s));
    MU_TRY(capture(s));
    return split(s);
}

static int count_threads(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        char path[300];
        char name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        FILE *file = fopen(path, "r");
        count += file && fgets(name, sizeof name, file) && strncmp(name, "muster-", 7) == 0;
        if (file)
            fclose(file);
    }
    closedir(folder);
    return count;
}

/* Whatever the call that fails, it is reported or harmless, and nothing is left behind. */
static void play(int rank) {
    scene s = {NULL, rank, gpu_copy_of((int32_t[4]){1 + rank}, 16), gpu_stream()};
    int objects = controls->live_objects;
    controls->fails = rank == 0 ? is_doomed : NULL;
    if (muster_group_open(MUSTER_OPTIONS(.device = gpu_device()), &s.group) != MUSTER_OK) {
        CHECK_TEXT(muster_last_error(), "out of memory");
        CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = gpu_device()), &s.group));
    }
    muster_status status = do_everything(&s);
    if (status != MUSTER_OK) {
        CHECK(status != MUSTER_ERR_TIMEOUT && ((tally *)job_shared())->failed);
        CHECK_TEXT(muster_last_error(), status == MUSTER_ERR_INVALID ? "failed" : "rank 0");
    }
    if (status == MUSTER_ERR_INVALID)
        muster_group_abort(s.group, "a call was refused on rank 0");
    job_sync();
    CHECK(muster_group_close(s.group) != MUSTER_ERR_TIMEOUT);
    while (count_threads() > 0)
        test_sleep_ms(1);
    CHECK_EQ(controls->live_objects, objects);
}

/* How often these are called depends on timing, and has no bound. */
static bool is_part_of_polling(const char *call) {
    return strstr("cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuEventQuery "
                  "cuStreamQuery cuThreadExchangeStreamCaptureMode ncclCommGetAsyncError",
                  call);
}

static void fail_each_call(const char *version, void (*run)(int, void (*)(int)),
                           const char *prefix) {
    bool every_call = test_knob("TEST_EVERY_CALL", 0);
    int failures = 0;
    gpu_set_flavour(version, "auto");
    setenv("STAND_IN_DELAY_US", "0", 1);
    test_allow_seconds(600);
    setenv("MUSTER_GPU_STREAMS", "2", 1);
    run(2, play);
    tally healthy = *(tally *)job_shared();
    for (const place *at = healthy.places; at->count > 0; at++) {
        int turns = is_part_of_polling(at->name) ? MU_MIN(at->count, MOST_POLLS) : at->count;
        if (!every_call)
            turns = strncmp(at->name, prefix, strlen(prefix)) == 0;
        doomed_place = at->hash;
        for (doomed_turn = 1; doomed_turn <= turns; doomed_turn++) {
            if (test_knob("TEST_VERBOSE", 0))
                fprintf(stderr, "failing call %d of %s\n", doomed_turn, at->name);
            run(2, play);
            failures += ((tally *)job_shared())->failed;
        }
    }
    printf("%d calls were made to fail\n", failures);
    CHECK(failures > 20);
}

TEST(each_call_fails_in_turn_with_blocking_communicators) {
    fail_each_call("22809", gpu_run, "");
}

/* Only the calls to NCCL differ from those above. */
TEST(each_call_fails_in_turn_with_non_blocking_communicators) {
    fail_each_call("22501", gpu_run, "nccl");
}

TEST(each_call_fails_in_turn_on_a_shared_gpu) {
    fail_each_call("22809", gpu_run_sharing, "");
}

GPU_TEST_ONCE(abort_and_close_return_though_nccls_abort_sticks, 2) {
    int32_t *number = gpu_number(0);
    int objects = controls->live_objects;
    muster_group *group = job_open(MUSTER_OPTIONS(.device = "cuda", .timeout_ms = 2000));
    muster_work *work = NULL;
    controls->abort_sticks = true;
    CHECK_OK(muster_recv(group, number, 1, MUSTER_I32, 1 - rank, MUSTER_CALL(.work = &work)));
    job_sync();
    muster_group_abort(group, "stuck");
    CHECK_STATUS(gpu_finish(work), MUSTER_ERR_ABORTED);
    CHECK(muster_group_close(group) != MUSTER_OK);
    CHECK_TEXT(muster_last_error(), "NCCL is stuck");
    controls->abort_sticks = false;
    while (controls->live_objects > objects)
        test_sleep_ms(1);
}

static void *unstick_soon(void *unused) {
    test_sleep_ms(50);
    controls->abort_sticks = false;
    return unused;
}

static void exit_slowly(void) {
    test_sleep_ms(200);
}

GPU_TEST_ONCE(exit_waits_for_an_abort_that_is_under_way, 2) {
    static muster_group *never_closed;
    pthread_t thread;
    CHECK(!atexit(exit_slowly));
    never_closed = gpu_open();
    gpu_check_sum(never_closed);
    controls->abort_sticks = true;
    job_sync();
    muster_group_abort(never_closed, "leaving");
    CHECK(!pthread_create(&thread, NULL, unstick_soon, NULL) && !pthread_detach(thread));
}

GPU_TEST_ONCE(an_asynchronous_error_reaches_every_rank, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(0);
    controls->remote_error = rank == 0;
    job_sync();
    muster_recv(group, number, 1, MUSTER_I32, 1 - rank, NULL);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_DEVICE, "rank 0", "remote error");
    muster_group_close(group);
}
