/* A buffer of 32-bit words in a job's kind of memory. Word i holds first + step * i, a form that
 * sums keep. */
#ifndef CLI_CHECK_WORDS_H
#define CLI_CHECK_WORDS_H

#include "bench/library.h"

typedef struct check_words {
    void *data; /* for calls */
    uint32_t *on_host;
    size_t count;
} check_words;

/* Starts zeroed, and is to be freed even on error. */
bench_status check_words_make(check_words *words, bench_job *job, size_t bytes);
/* After a bad status it first aborts the job, or freeing might wait for a kernel for ever. Returns
 * the status. */
bench_status check_words_free(check_words *words, bench_job *job, bench_status status);
bench_status check_words_fill(check_words *words, bench_job *job, uint32_t first, uint32_t step);
/* BENCH_WRONG unless all are right. `origin` says in the error where they came from. */
bench_status check_words_verify(check_words *words, bench_job *job, uint32_t first, uint32_t step,
                                const char *origin);

#endif
