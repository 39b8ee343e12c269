#include "check/words.h"

#include "bench/cuda.h"

#include <stdlib.h>

bench_status check_words_make(check_words *words, bench_job *job, size_t bytes) {
    words->count = bytes < sizeof(uint32_t) ? 1 : bytes / sizeof(uint32_t);
    words->on_host = calloc(words->count, sizeof(uint32_t));
    if (!words->on_host)
        return bench_error(job, BENCH_FAILED, "out of memory for %zu bytes", bytes);
    if (job->stream)
        return bench_cuda_alloc(job, words->count * sizeof(uint32_t), &words->data);
    words->data = words->on_host;
    return BENCH_OK;
}

bench_status check_words_free(check_words *words, bench_job *job, bench_status status) {
    if (status != BENCH_OK)
        muster_group_abort(job->state, job->error);
    if (words->data != words->on_host)
        bench_cuda_free(words->data);
    free(words->on_host);
    *words = (check_words){0};
    return status;
}

bench_status check_words_fill(check_words *words, bench_job *job, uint32_t first, uint32_t step) {
    for (size_t i = 0; i < words->count; i++)
        words->on_host[i] = first + step * (uint32_t)i;
    if (!job->stream)
        return BENCH_OK;
    return bench_cuda_upload(job, words->data, words->on_host, words->count * sizeof(uint32_t));
}

bench_status check_words_verify(check_words *words, bench_job *job, uint32_t first, uint32_t step,
                                const char *origin) {
    if (job->stream)
        BENCH_TRY(
            bench_cuda_download(job, words->on_host, words->data, words->count * sizeof(uint32_t)));
    for (size_t i = 0; i < words->count; i++) {
        uint32_t expected = first + step * (uint32_t)i;
        if (words->on_host[i] != expected)
            return bench_error(job, BENCH_WRONG, "wrong data from %s: word %zu is %#x, not %#x",
                               origin, i, words->on_host[i], expected);
    }
    return BENCH_OK;
}
