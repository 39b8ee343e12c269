#include "commands.h"
#include "common/text.h"

#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <muster.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "usage: muster status [--pid PID] [--watch[=SECONDS]] [--json | --prometheus]\n\n"
    "Shows what every rank of your live groups on this machine is doing, and whom it waits for.\n"
    "It works on a job that hangs, and covers the groups' ranks on other machines too.\n\n"
    "  -p, --pid PID          only the groups that this process is in\n"
    "  -w, --watch[=SECONDS]  again and again, every second by default\n"
    "      --json             one JSON object instead of tables\n"
    "      --prometheus       counters in Prometheus's text format instead\n";

typedef enum form { TABLES, JSON, PROMETHEUS } form;

enum { HOST_WIDTH = 20 };

/* A group's ranks are visited one after another. */
typedef struct listing {
    int groups;
    uint64_t group_id;
    int last_rank;
    char error[2048]; /* the last one printed for this group */
} listing;

static bool begins_group(listing *seen, const muster_rank_report *report) {
    bool begins =
        seen->groups == 0 || seen->group_id != report->group_id || report->rank <= seen->last_rank;
    seen->groups += begins;
    seen->group_id = report->group_id;
    seen->last_rank = report->rank;
    return begins;
}

static void print_member(const char *key, const char *text) {
    printf(", \"%s\": ", key);
    cli_print_quoted(stdout, text);
}

static void print_as_json(const muster_rank_report *report, void *arg) {
    listing *seen = arg;
    if (begins_group(seen, report)) {
        printf("%s\n{\"id\": \"%016" PRIx64 "\"", seen->groups == 1 ? "{\"groups\": [" : "]},",
               report->group_id);
        print_member("name", report->group);
        print_member("description", report->description);
        printf(", \"size\": %d, \"ranks\": [", report->world_size);
    } else {
        putchar(',');
    }
    printf("\n  {\"rank\": %d", report->rank);
    print_member("host", report->host);
    printf(", \"pid\": %d", report->pid);
    print_member("state", report->state);
    print_member("operation", report->operation);
    printf(", \"elapsed_ms\": %" PRId64, report->elapsed_ms);
    print_member("waits_for", report->waits_for);
    print_member("error", report->error);
    printf(", \"job_rank\": %d, \"collectives\": %" PRIu64 ", \"transfers\": %" PRIu64
           ", \"bytes\": %" PRIu64 ", \"failures\": %" PRIu64,
           report->job_rank, report->collectives, report->transfers, report->bytes,
           report->failures);
    const muster_lateness *late = &report->lateness;
    printf(", \"compared\": %" PRIu64 ", \"times_last\": %" PRIu64 ", \"cost_ms\": %" PRId64
           ", \"straggler_share\": %.3f}",
           late->compared, late->times_last, late->cost_ns / 1000000, late->share);
}

static void print_elapsed(int64_t ms) {
    if (ms < 1000)
        printf("%" PRId64 " ms", ms);
    else if (ms < 120000)
        printf("%.1f s", (double)ms / 1000);
    else
        printf("%" PRId64 " min", ms / 60000);
}

static void print_activity(const muster_rank_report *report) {
    bool is_pending = !strcmp(report->state, "waiting") || !strcmp(report->state, "forming");
    if (report->operation[0]) {
        fputs(is_pending ? "in " : "last in ", stdout);
        cli_print_plain(stdout, report->operation);
        fputs(is_pending ? " for " : ", ", stdout);
        print_elapsed(report->elapsed_ms);
        fputs(is_pending ? "" : " ago", stdout);
    }
    if (report->waits_for[0]) {
        fputs(report->operation[0] ? ", waits for " : "waits for ", stdout);
        cli_print_plain(stdout, report->waits_for);
    }
}

static void print_straggler(const muster_lateness *late) {
    printf("    straggler: costs the others %.0f%% of their time; last in %" PRIu64 " of %" PRIu64
           " collectives, for ",
           100 * late->share, late->times_last, late->compared);
    print_elapsed(late->cost_ns / 1000000);
    puts(" in all");
}

static void print_heading(listing *seen, const muster_rank_report *report) {
    printf("%sgroup ", seen->groups > 1 ? "\n" : "");
    cli_print_quoted(stdout, report->description[0] ? report->description : report->group);
    printf(" (id %016" PRIx64 "), size %d\n", report->group_id, report->world_size);
    printf("  %-11s%-*s %8s  %-8s %s\n", "", HOST_WIDTH, "HOST", "PID", "STATE", "OPERATION");
    seen->error[0] = '\0';
}

static void print_as_row(const muster_rank_report *report, void *arg) {
    listing *seen = arg;
    if (begins_group(seen, report))
        print_heading(seen, report);
    size_t host_length = strlen(report->host);
    printf("  rank %-6d", report->job_rank);
    cli_print_plain(stdout, report->host);
    printf("%*s %8d  %-8s ", host_length < HOST_WIDTH ? (int)(HOST_WIDTH - host_length) : 0, "",
           report->pid, report->state);
    print_activity(report);
    putchar('\n');
    if (report->lateness.share > 0)
        print_straggler(&report->lateness);
    if (report->error[0] && strncmp(seen->error, report->error, sizeof seen->error - 1) != 0) {
        snprintf(seen->error, sizeof seen->error, "%s", report->error);
        fputs("    error: ", stdout);
        cli_print_plain(stdout, report->error);
        putchar('\n');
    }
}

static muster_status list_groups(int pid, bool as_json) {
    listing seen = {0};
    muster_status status = muster_inspect(pid, as_json ? print_as_json : print_as_row, &seen);
    if (as_json && seen.groups > 0)
        puts("]}\n]}");
    else if (seen.groups == 0 && status == MUSTER_OK)
        puts(as_json ? "{\"groups\": []}" : "no live groups");
    return status;
}

static void print_metrics(const char *text, size_t length, void *out) {
    fwrite(text, 1, length, out);
}

static int show(int pid, form shape) {
    muster_status status = shape == PROMETHEUS ? muster_metrics(pid, print_metrics, stdout)
                                               : list_groups(pid, shape == JSON);
    if (status != MUSTER_OK)
        fprintf(stderr, "muster status: %s\n", muster_last_error());
    return status == MUSTER_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Until it is interrupted, its reader goes, or the process that it watches cannot be asked. */
static int watch(int pid, form shape, unsigned seconds) {
    static char screen[1 << 16]; /* so that a terminal is cleared and drawn in one write */
    setvbuf(stdout, screen, _IOFBF, sizeof screen);
    for (;; sleep(seconds)) {
        fputs(shape == TABLES && isatty(STDOUT_FILENO) ? "\033[H\033[J" : "", stdout);
        int status = show(pid, shape);
        if (putchar('\n') == EOF || fflush(stdout) != 0 || (pid && status != EXIT_SUCCESS))
            return EXIT_FAILURE;
    }
}

static int refuse(const char *problem, const char *word) {
    fprintf(stderr, "muster status: %s ", problem);
    cli_print_quoted(stderr, word);
    fprintf(stderr, "\n%s", usage);
    return CLI_EXIT_USAGE;
}

int cli_status(int argc, char **argv) {
    static const struct option options[] = {
        {"pid", required_argument, NULL, 'p'}, {"watch", optional_argument, NULL, 'w'},
        {"json", no_argument, NULL, 'j'},      {"prometheus", no_argument, NULL, 'm'},
        {"help", no_argument, NULL, 'h'},      {0}};
    int64_t pid = 0;
    int64_t seconds = 0;
    form shape = TABLES;
    for (int option; (option = getopt_long(argc, argv, "p:w::h", options, NULL)) != -1;) {
        if (option == 'h' || option == '?') {
            fputs(usage, option == 'h' ? stdout : stderr);
            return option == 'h' ? EXIT_SUCCESS : CLI_EXIT_USAGE;
        }
        if (option == 'p' && !cli_parse_integer(optarg, 1, INT_MAX, &pid))
            return refuse("--pid takes a process id, not", optarg);
        if (option == 'w' && !cli_parse_integer(optarg ? optarg : "1", 1, 86400, &seconds))
            return refuse("--watch takes 1 to 86400 seconds, not", optarg);
        if (option != 'j' && option != 'm')
            continue;
        if (shape == (option == 'j' ? PROMETHEUS : JSON))
            return refuse("--json does not go with", "--prometheus");
        shape = option == 'j' ? JSON : PROMETHEUS;
    }
    if (optind < argc)
        return refuse("unexpected argument", argv[optind]);
    return seconds ? watch((int)pid, shape, (unsigned)seconds) : show((int)pid, shape);
}
