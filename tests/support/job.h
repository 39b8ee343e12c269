/* Runs the ranks of a test as processes on loopback. */
#ifndef TESTS_SUPPORT_JOB_H
#define TESTS_SUPPORT_JOB_H

#include "support/test.h"

#include <sys/types.h>

#define JOB_MOST_RANKS 256
#define JOB_SHARED_BYTES 65536

/* A test whose body runs on each of `size` ranks. */
#define RANKS_TEST(name, size)         \
    static void name##_body(int rank); \
    TEST(name) {                       \
        job_run(size, name##_body);    \
    }                                  \
    static void name##_body(__attribute__((unused)) int rank)

/* Forks the ranks with torchrun's variables set; rank 0 is to host the store. Fails the test if a
 * rank fails. Ranks inherit the caller's memory and environment. The caller must have no threads.
 * TEST_RANKS_PER_HOST=N in the environment deals the ranks out to pretended machines. */
void job_run(int size, void (*body)(int rank));

/* ---- Inside a rank ---- */

int job_size(void);
pid_t job_pid(int rank);
/* Zeroed memory that all ranks share. It lasts until the next job_run. */
void *job_shared(void);
/* Meets the other ranks, bar victims, without muster. */
void job_sync(void);
/* This rank may die or stop; it is killed when the others are done. */
void job_mark_victim(int rank);
/* Marks this rank, then raises the signal. */
void job_raise(int signal_number);
/* Opens the launcher's group and waits for it. `options` may be NULL. */
muster_group *job_open(const muster_options *options);

#endif
