/* A whole run: every case that the options name. */
#ifndef CLI_BENCH_SUITE_H
#define CLI_BENCH_SUITE_H

#include "bench/options.h"

/* Reads the arguments. Returns false, with the exit status, if help or an error ends the program.
 */
bool bench_read_arguments(bench_options *options, const bench_library *library, const char *program,
                          int argc, char **argv, int *exit_status);
/* Runs this rank's part and returns its exit status. */
int bench_run_suite(const bench_library *library, const bench_options *options,
                    const char *program);
/* Prints the job's error unless `status` is BENCH_OK, closes it, and returns the exit status. */
int bench_conclude(bench_job *job, bench_status status, const char *program);

#endif
