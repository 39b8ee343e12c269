#include "bench/suite.h"

#include "bench/report.h"
#include "commands.h"
#include "common/text.h"

#include <stdio.h>
#include <stdlib.h>

bool bench_read_arguments(bench_options *options, const bench_library *library, const char *program,
                          int argc, char **argv, int *exit_status) {
    if (!bench_parse_options(options, library, argc, argv)) {
        fprintf(stderr, "%s: ", program);
        cli_print_plain(stderr, options->error);
        fprintf(stderr, "\n`%s --help` lists the options.\n", program);
        *exit_status = CLI_EXIT_USAGE;
        return false;
    }
    if (options->help)
        bench_print_help(library, program);
    *exit_status = EXIT_SUCCESS;
    return !options->help;
}

/* Takes one digit off a number of mixed radix. */
static int take_digit(int *number, int radix) {
    int digit = *number % radix;
    *number /= radix;
    return digit;
}

static int combinations(const bench_options *options) {
    return options->operations.count * options->sizes.count * options->dtypes.count *
           options->ops.count * options->styles.count;
}

/* Cases that are compared with each other run close together. False for a combination that would
 * repeat an earlier one, since its operation has no use for a size or an op. */
static bool find_case(const bench_options *options, int number, bench_case *what) {
    what->style = options->styles.items[take_digit(&number, options->styles.count)];
    int op = take_digit(&number, options->ops.count);
    int dtype = take_digit(&number, options->dtypes.count);
    int size = take_digit(&number, options->sizes.count);
    what->operation = &bench_operations[options->operations.items[number]];
    what->op = (muster_op)options->ops.items[op];
    what->dtype = (muster_dtype)options->dtypes.items[dtype];
    what->peer = options->peer;
    what->in_place = options->in_place && what->operation->kind == BENCH_ALL_REDUCE;
    bool is_barrier = what->operation->kind == BENCH_BARRIER;
    what->bytes = is_barrier ? 0 : options->sizes.bytes[size];
    if (is_barrier && size + dtype > 0)
        return false;
    return op == 0 || what->operation->traits & BENCH_REDUCES;
}

static int count_cases(const bench_options *options) {
    int total = 0;
    bench_case what;
    for (int number = 0; number < combinations(options); number++)
        total += find_case(options, number, &what);
    return total;
}

static bench_status run_cases(bench_job *job, bench_buffers *buffers, bench_report *report) {
    const bench_options *options = report->options;
    int total = count_cases(options);
    int measured = 0;
    for (int number = 0; number < combinations(options); number++) {
        bench_case what;
        bench_result result;
        if (!find_case(options, number, &what))
            continue;
        bench_report_progress(report, &what, report->rows, total);
        bench_status status = bench_measure(job, buffers, &what, &options->method, &result);
        if (status > BENCH_UNSUPPORTED)
            return status;
        bench_report_row(report, &what, status == BENCH_OK ? &result : NULL);
        measured += status == BENCH_OK;
    }
    return measured ? BENCH_OK : BENCH_UNSUPPORTED;
}

int bench_conclude(bench_job *job, bench_status status, const char *program) {
    if (status != BENCH_OK && job->size > 0)
        fprintf(stderr, "%s: on rank %d: %s\n", program, job->rank, job->error);
    else if (status != BENCH_OK)
        fprintf(stderr, "%s: %s\n", program, job->error);
    bench_close(job, status == BENCH_FAILED);
    return status == BENCH_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

int bench_run_suite(const bench_library *library, const bench_options *options,
                    const char *program) {
    bench_job job = {.library = library, .device = options->device};
    job.timeout_ms = options->timeout_ms;
    if (library->open(&job) != BENCH_OK)
        return bench_conclude(&job, BENCH_FAILED, program);
    bench_buffers buffers = {.heap = options->heap ? library : NULL};
    bench_report report = bench_report_begin(&job, options);
    bench_status status = run_cases(&job, &buffers, &report);
    bench_report_end(&report, status == BENCH_OK ? NULL : job.error);
    /* A launcher ends the job when a rank fails, so none leaves before rank 0 has reported. */
    if (status == BENCH_UNSUPPORTED || status == BENCH_WRONG)
        bench_maximum(&job, &(double){0}, 1);
    if (buffers.heap) /* MPI's heap ends with the job */
        bench_buffers_free(&buffers);
    int exit_status = bench_conclude(&job, status, program);
    bench_buffers_free(&buffers);
    return exit_status;
}
