/* Prints results as they come, on rank 0: a table in nccl-tests' terms, or one JSON object with a
 * line for each row. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include "bench/options.h"

typedef struct bench_report {
    const bench_job *job;
    const bench_options *options;
    bool silent;
    bool on_terminal;
    int rows;
} bench_report;

bench_report bench_report_begin(const bench_job *job, const bench_options *options);
/* Says what is being measured, if stderr is a terminal. */
void bench_report_progress(const bench_report *report, const bench_case *what, int done, int total);
/* With `result` NULL the case was skipped, and the job's error says why. */
void bench_report_row(bench_report *report, const bench_case *what, const bench_result *result);
/* `error` is NULL if all went well. */
void bench_report_end(const bench_report *report, const char *error);

#endif
