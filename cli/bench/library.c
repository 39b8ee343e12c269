#include "bench/library.h"

#include "bench/cuda.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

bench_status bench_error(bench_job *job, bench_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(job->error, sizeof job->error, format, arguments);
    va_end(arguments);
    return status;
}

bool bench_is_gpu(const char *device) {
    return device && !strncmp(device, "cuda", strlen("cuda"));
}

bench_status bench_finish(bench_job *job) {
    return job->library->finish ? job->library->finish(job) : BENCH_OK;
}

void bench_close(bench_job *job, bool failed) {
    job->library->close(job, failed);
    /* After a failure a kernel may still spin, and freeing would wait for it. */
    if (job->stream && !failed)
        bench_cuda_close(job);
}

/* A GPU job reduces in device memory, so that it does not start UCX beside what it times. */
bench_status bench_maximum(bench_job *job, double *values, size_t count) {
    bench_call call = {.kind = BENCH_ALL_REDUCE, .count = count, .dtype = MUSTER_F64};
    call.op = MUSTER_MAX;
    call.in = call.out = job->stream ? job->scratch : values;
    if (!job->stream)
        return job->library->call(job, &call);
    BENCH_TRY(bench_cuda_upload(job, job->scratch, values, count * sizeof *values));
    BENCH_TRY(job->library->call(job, &call));
    BENCH_TRY(bench_finish(job));
    BENCH_TRY(bench_cuda_wait(job));
    return bench_cuda_download(job, values, job->scratch, count * sizeof *values);
}

double bench_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

bench_status bench_load(bench_job *job, const char *path, const bench_symbol *symbols) {
    void *handle = dlopen(path, RTLD_NOW);
    if (!handle)
        return bench_error(job, BENCH_FAILED, "cannot load %s", dlerror());
    for (; symbols->name; symbols++) {
        void *address = dlsym(handle, symbols->name);
        if (!address)
            return bench_error(job, BENCH_FAILED, "%s lacks %s", path, symbols->name);
        memcpy(symbols->slot, &address, sizeof address);
    }
    return BENCH_OK;
}
