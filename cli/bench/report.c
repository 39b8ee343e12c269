#include "bench/report.h"

#include "common/text.h"

#include <stdio.h>
#include <unistd.h>

static void print_flag(const char *name, bool value) {
    printf("\"%s\": %s, ", name, value ? "true" : "false");
}

static void begin_json(const bench_report *report) {
    const bench_options *options = report->options;
    const bench_job *job = report->job;
    printf("{\"library\": \"%s\", \"version\": ", job->library->name);
    cli_print_quoted(stdout, job->version);
    printf(", \"ranks\": %d, \"device\": \"%s\", ", job->size, job->stream ? "cuda" : "cpu");
    print_flag("rewrite", options->method.rewrite);
    print_flag("in_place", options->in_place);
    print_flag("read", options->method.read);
    print_flag("alone", options->method.alone);
    print_flag("heap", options->heap);
    printf("\"results\": [");
}

static void describe_method(const bench_options *options) {
    printf("# Size is the larger buffer's. Time is the median batch on its slowest rank. Inputs "
           "are %s.\n",
           options->method.rewrite ? "rewritten" : "unchanged");
    if (options->heap)
        printf("# Buffers are from the shared heap.\n");
    if (options->in_place)
        printf("# all_reduce is in place.\n");
    if (options->method.alone)
        printf("# Each call is timed alone, after a barrier.\n");
    if (options->method.read)
        printf("# Time includes reading the result.\n");
}

static void begin_table(const bench_report *report) {
    const bench_job *job = report->job;
    printf("# %s %s, %d rank%s on the %s\n", job->library->name, job->version, job->size,
           job->size == 1 ? " (start more with -n)" : "s", job->stream ? "GPU" : "CPU");
    describe_method(report->options);
    printf("%-16s %11s %-6s %-4s %-7s %12s %11s %11s%s  %s\n", "# operation", "size", "dtype", "op",
           "style", "time us", "algbw GB/s", "busbw GB/s", job->stream ? "     host us" : "",
           "data");
}

bench_report bench_report_begin(const bench_job *job, const bench_options *options) {
    bench_report report = {.job = job, .options = options, .silent = job->rank != 0};
    report.on_terminal = !report.silent && isatty(STDERR_FILENO);
    if (!report.silent)
        (options->json ? begin_json : begin_table)(&report);
    return report;
}

void bench_report_progress(const bench_report *report, const bench_case *what, int done,
                           int total) {
    char size[32];
    /* JSON leaves its line open, and on a shared terminal progress would overwrite it. */
    if (report->on_terminal && !(report->options->json && isatty(STDOUT_FILENO)))
        fprintf(stderr, "[%d/%d] %s %s\r", done + 1, total, what->operation->name,
                bench_size_text(what->bytes, size, sizeof size));
}

static void clear_progress(const bench_report *report) {
    if (report->on_terminal)
        fputs("\033[K", stderr);
}

static const char *op_name(const bench_case *what) {
    return what->operation->traits & BENCH_REDUCES ? muster_op_name(what->op) : "none";
}

static double algbw(const bench_result *result) {
    return (double)result->bytes / result->median / 1e9;
}

static double busbw(const bench_report *report, const bench_case *what,
                    const bench_result *result) {
    return algbw(result) * bench_bus_factor(what->operation, report->job->size);
}

static void print_json_row(const bench_report *report, const bench_case *what,
                           const bench_result *result) {
    printf("%s\n{\"operation\": \"%s\", \"size\": %zu, \"dtype\": \"%s\", \"op\": \"%s\", "
           "\"style\": \"%s\", ",
           report->rows ? "," : "", what->operation->name, what->bytes,
           muster_dtype_name(what->dtype), op_name(what),
           report->job->library->styles[what->style]);
    if (!result) {
        printf("\"skipped\": ");
        cli_print_quoted(stdout, report->job->error);
        printf("}");
        return;
    }
    printf("\"bytes\": %zu, \"time_us\": %.4f, \"fastest_us\": %.4f, \"slowest_us\": %.4f, "
           "\"host_us\": %.4f, \"algbw_gbs\": %.6g, \"busbw_gbs\": %.6g, \"batches\": %d, "
           "\"iterations\": %d}",
           result->bytes, result->median * 1e6, result->fastest * 1e6, result->slowest * 1e6,
           result->host * 1e6, algbw(result), busbw(report, what, result), result->batches,
           result->iterations);
}

static void print_table_row(const bench_report *report, const bench_case *what,
                            const bench_result *result) {
    char size[32];
    printf("%-16s %11s %-6s %-4s %-7s ", what->operation->name,
           bench_size_text(result ? result->bytes : what->bytes, size, sizeof size),
           muster_dtype_name(what->dtype), op_name(what),
           report->job->library->styles[what->style]);
    if (!result) {
        printf("skipped: %s\n", report->job->error);
        return;
    }
    printf("%12.3f %11.3f %11.3f", result->median * 1e6, algbw(result),
           busbw(report, what, result));
    if (report->job->stream)
        printf(" %11.3f", result->host * 1e6);
    printf("  %s\n", result->bytes ? "verified" : "none");
}

void bench_report_row(bench_report *report, const bench_case *what, const bench_result *result) {
    if (report->silent)
        return;
    clear_progress(report);
    (report->options->json ? print_json_row : print_table_row)(report, what, result);
    fflush(stdout);
    report->rows++;
}

void bench_report_end(const bench_report *report, const char *error) {
    clear_progress(report);
    if (report->silent || !report->options->json)
        return;
    printf("\n], \"error\": ");
    if (error)
        cli_print_quoted(stdout, error);
    printf("%s}\n", error ? "" : "null");
    fflush(stdout);
}
