#include "commands.h"
#include "common/text.h"
#include "trace/timeline.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DEFAULT_OUTPUT "muster-trace.json"

static const char usage[] =
    "usage: muster trace [-o FILE] [PATH...]\n\n"
    "Merges flight recorder dumps into one timeline for Perfetto, and says where each rank was.\n"
    "A PATH is a dump, or a folder to search for them; the default is $MUSTER_TRACE_DIR.\n\n"
    "  -o, --output FILE  where the timeline goes (" DEFAULT_OUTPUT ")\n";

static void print_gap(int64_t first, int64_t end) {
    if (end == first + 1)
        printf("  rank %" PRId64 ": no dump\n", first);
    else if (end > first)
        printf("  ranks %" PRId64 "-%" PRId64 ": no dump\n", first, end - 1);
}

/* Goes through the ranks of a group, and their numbers in the job if the dump lists them. */
typedef struct roll {
    json job_ranks;
    json last;
    int64_t rank;
} roll;

/* Names the ranks before `end` as missing, and steps past `end`. */
static void print_missing(roll *at, int64_t end) {
    int64_t job_rank = 0;
    for (; json_is_array(at->job_ranks) && at->rank <= end; at->rank++) {
        at->last = json_next(at->job_ranks, at->last);
        if (!json_to_integer(at->last, 0, INT32_MAX, &job_rank)) {
            at->job_ranks = (json){NULL, NULL};
            break;
        }
        if (at->rank < end)
            print_gap(job_rank, job_rank + 1);
    }
    print_gap(at->rank, end);
    at->rank = end + 1;
}

static void print_rank(const catalog_entry *entry) {
    printf("  rank %" PRId64 " (host ", entry->header.job_rank);
    cli_print_plain(stdout, entry->header.host);
    printf(", pid %" PRId64 "): ", entry->header.pid);
    cli_print_plain(stdout, entry->position[0] ? entry->position : "no operations");
    printf("%s%s\n", entry->position[0] ? ", " : "", entry->state);
}

static void print_group(const catalog_entry *entries, size_t count) {
    const dump_header *header = &entries[0].header;
    const char *error = "";
    fputs("group ", stdout);
    cli_print_quoted(stdout, header->description);
    printf(" (id %s), size %" PRId64 "\n", header->group_id, header->world_size);
    dump_file first = {.text = NULL};
    bool has_gaps = (int64_t)count < header->world_size && dump_open(entries[0].path, &first);
    roll at = {.job_ranks = has_gaps ? first.job_ranks : (json){NULL, NULL}};
    for (size_t i = 0; i < count; i++) {
        print_missing(&at, entries[i].header.rank);
        print_rank(&entries[i]);
        error = error[0] ? error : entries[i].header.error;
    }
    print_missing(&at, header->world_size);
    dump_close(&first);
    if (error[0]) {
        fputs("  failed: ", stdout);
        cli_print_plain(stdout, error);
        putchar('\n');
    }
}

static void print_groups(const catalog *found) {
    for (size_t first = 0, end = 0; first < found->count; first = end) {
        while (end < found->count &&
               catalog_same_group(&found->entries[first], &found->entries[end]))
            end++;
        print_group(found->entries + first, end - first);
    }
}

static bool spares_the_dumps(const catalog *found, const char *output) {
    struct stat target, source;
    if (stat(output, &target) != 0)
        return true;
    for (size_t i = 0; i < found->count; i++) {
        if (stat(found->entries[i].path, &source) == 0 && source.st_dev == target.st_dev &&
            source.st_ino == target.st_ino)
            return trace_complain(output, "it is one of the dumps; choose another output");
    }
    return true;
}

static bool merge(char **paths, int count, const char *output) {
    catalog found = {0};
    for (int i = 0; i < count; i++)
        catalog_add(&found, paths[i]);
    bool merged = found.count > 0 && spares_the_dumps(&found, output);
    if (merged) {
        catalog_sort(&found);
        print_groups(&found);
        merged = timeline_write(&found, output);
    }
    if (merged) {
        printf("wrote %zu dump%s to ", found.count, found.count == 1 ? "" : "s");
        cli_print_quoted(stdout, output);
        puts(", which Perfetto opens");
    }
    catalog_free(&found);
    return merged && !found.incomplete;
}

int cli_trace(int argc, char **argv) {
    static const struct option options[] = {
        {"output", required_argument, NULL, 'o'}, {"help", no_argument, NULL, 'h'}, {0}};
    const char *output = DEFAULT_OUTPUT;
    for (int option; (option = getopt_long(argc, argv, "o:h", options, NULL)) != -1;) {
        if (option != 'o') {
            fputs(usage, option == 'h' ? stdout : stderr);
            return option == 'h' ? EXIT_SUCCESS : CLI_EXIT_USAGE;
        }
        output = optarg;
    }
    char *fallback = getenv("MUSTER_TRACE_DIR");
    if (optind == argc && (!fallback || !fallback[0])) {
        fprintf(stderr, "muster trace: name the dumps, or set MUSTER_TRACE_DIR\n%s", usage);
        return CLI_EXIT_USAGE;
    }
    bool merged =
        optind == argc ? merge(&fallback, 1, output) : merge(argv + optind, argc - optind, output);
    return merged ? EXIT_SUCCESS : EXIT_FAILURE;
}
