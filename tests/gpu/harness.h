/* For tests that need a GPU. They run on the stand-ins, or with TEST_REAL_GPU=1 on the machine's
 * driver and NCCL, where ranks may share a GPU. */
#ifndef TESTS_GPU_HARNESS_H
#define TESTS_GPU_HARNESS_H

#include "stand_in/controls.h"
#include "support/job.h"

typedef struct driver_calls {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define DRIVER_FIELD(name, parameters) int(*name) parameters;
    MU_CUDA_CALLS(DRIVER_FIELD)
    MORE_CUDA_CALLS(DRIVER_FIELD)
} driver_calls;

/* Both are set by gpu_start. `controls` is NULL on a real GPU. */
extern driver_calls driver;
extern stand_in_controls *controls;

#define CU(name, ...) CHECK_EQ(driver.name(__VA_ARGS__), MU_CUDA_SUCCESS)

#define GPU_TEST_WITH(run, name, size) \
    static void name##_body(int rank); \
    TEST(name) {                       \
        run(size, name##_body);        \
    }                                  \
    static void name##_body(__attribute__((unused)) int rank)

/* On the stand-ins, once for each way in which versions and modes of NCCL differ. */
#define GPU_TEST(name, size) GPU_TEST_WITH(gpu_run_each_flavour, name, size)
#define GPU_TEST_ONCE(name, size) GPU_TEST_WITH(gpu_run, name, size)
/* All ranks are on one GPU, and use CUDA IPC. In the second, each has one hardware queue. */
#define SHARED_TEST(name, size) GPU_TEST_WITH(gpu_run_sharing, name, size)
#define SERIAL_TEST(name, size) GPU_TEST_WITH(gpu_run_sharing_serially, name, size)

bool gpu_is_real(void);
/* job_run, with gpu_start on each rank. */
void gpu_run(int size, void (*body)(int rank));
/* gpu_run, skipped on a real GPU. */
void gpu_run_on_stand_ins(int size, void (*body)(int rank));
void gpu_run_each_flavour(int size, void (*body)(int rank));
/* gpu_run, with all streams in one hardware queue, where every false dependency shows. */
void gpu_run_in_one_queue(int size, void (*body)(int rank));
/* gpu_run, with each rank on a machine of its own as far as muster knows. */
void gpu_run_on_machines(int size, void (*body)(int rank));
void gpu_run_sharing(int size, void (*body)(int rank));
void gpu_run_sharing_serially(int size, void (*body)(int rank));
/* Chooses the stand-in's version of NCCL, and MUSTER_NCCL_MODE. */
void gpu_set_flavour(const char *version, const char *mode);
/* Loads the driver, and makes this rank's device current. */
void gpu_start(int rank);
void gpu_start_sharing(int rank);
const char *gpu_device(void);
muster_group *gpu_open(void);

/* Memory lasts until gpu_free, or to the end of the process. Copies are over when they return, and
 * wait for the default stream. */
void *gpu_alloc(size_t bytes);
void *gpu_alloc_pooled(size_t bytes); /* stream-ordered, so CUDA IPC cannot export it */
void gpu_free(void *buffer);
void gpu_upload(void *buffer, const void *from, size_t bytes);
void gpu_download(void *to, const void *buffer, size_t bytes);
void *gpu_copy_of(const void *from, size_t bytes);
/* As test_fill and test_holds. */
void gpu_fill(void *buffer, size_t bytes, uint64_t seed);
void *gpu_filled(size_t bytes, uint64_t seed);
bool gpu_holds(const void *buffer, size_t bytes, uint64_t seed);
int32_t *gpu_number(int32_t value);
int32_t gpu_read_number(const int32_t *number);
/* Adds up 1 from each rank, and checks the result. */
void gpu_check_sum(muster_group *group);
/* Of the current device's memory. On the stand-ins, only this process's use counts. */
size_t gpu_used_bytes(void);

/* One that does not wait for the default stream. */
mu_stream *gpu_stream(void);
/* Holds up the stream until 1 is stored in the word. */
_Atomic uint32_t *gpu_gate(mu_stream *stream);
mu_cuda_exec *gpu_end_capture(mu_stream *stream);

/* Waits for the work, and releases it. */
muster_status gpu_finish(muster_work *work);

#endif
