/* A call that is under way while another thread closes its group. The stand-in driver holds the
 * call at one of CUDA's functions until close has returned. */
#include "harness.h"

#include "group/group.h"

#include <pthread.h>
#include <string.h>

static const char *held_function;
static _Thread_local bool is_the_caller;
static _Atomic bool is_held;
static _Atomic bool is_closed;

static bool hold_until_closed(const char *function) {
    if (is_the_caller && !strcmp(function, held_function)) {
        is_held = true;
        while (!is_closed)
            test_sleep_ms(1);
    }
    return false;
}

static void *close_when_held(void *group) {
    while (!is_held)
        test_sleep_ms(1);
    CHECK_OK(muster_group_close(group));
    is_closed = true;
    return NULL;
}

static void close_during(const char *function, bool captures) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    mu_stream *stream = gpu_stream();
    pthread_t closer;
    gpu_check_sum(group);
    held_function = function;
    is_the_caller = true;
    controls->fails = hold_until_closed;
    CHECK(!pthread_create(&closer, NULL, close_when_held, group));
    if (captures)
        CU(cuStreamBeginCapture_v2, stream, 1);
    CHECK_ERROR(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                                  MUSTER_CALL(.stream = stream)),
                MUSTER_ERR_INVALID, "another thread has closed");
    CHECK(!pthread_join(closer, NULL));
}

GPU_TEST_WITH(gpu_run_on_stand_ins, an_operation_is_refused, 1) {
    close_during("cuPointerGetAttributes", false);
}

GPU_TEST_WITH(gpu_run_on_stand_ins, a_capture_is_refused, 1) {
    close_during("cuPointerGetAttributes", true);
}

static void *register_and_be_held(void *group) {
    static int32_t unknown_to_cuda;
    is_the_caller = true;
    muster_buffer_register(group, &unknown_to_cuda, sizeof unknown_to_cuda);
    return NULL;
}

static void *close_during_two_calls(void *arg) {
    muster_group *group = arg;
    while (group->calls < 3)
        test_sleep_ms(1);
    muster_group_close(group);
    return NULL;
}

/* It waits for its turn behind another that is held, and the close ends that wait. */
GPU_TEST_WITH(gpu_run_on_stand_ins, registering_is_refused, 1) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    pthread_t threads[2];
    held_function = "cuPointerGetAttributes";
    controls->fails = hold_until_closed;
    CHECK(!pthread_create(&threads[0], NULL, register_and_be_held, group));
    while (!is_held)
        test_sleep_ms(1);
    CHECK(!pthread_create(&threads[1], NULL, close_during_two_calls, group));
    CHECK_ERROR(muster_buffer_register(group, number, sizeof *number), MUSTER_ERR_INVALID,
                "another thread has closed");
    is_closed = true;
    CHECK(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
}
