/* The report: lines as they come, or one JSON object from rank 0 at the end. */
#include "check/check.h"

#include "common/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static const char *const cures[] = {
    [MUSTER_ERR_INVALID] = "correct the setting or the launcher's variable that is named above",
    [MUSTER_ERR_UNSUPPORTED] = "install or upgrade what is named above, on every machine",
    [MUSTER_ERR_MISMATCH] = "give all ranks the same build of muster, settings and arguments",
    [MUSTER_ERR_TIMEOUT] = "see that every rank was started and that no firewall stands between "
                           "the machines; allow a slow start with --timeout-ms",
    [MUSTER_ERR_PEER_LOST] = "read the output of the rank that is named above, and its machine's "
                             "kernel log for a kill for want of memory",
    [MUSTER_ERR_ABORTED] = "see the problem that the rank named above reports",
    [MUSTER_ERR_RENDEZVOUS] = "give all ranks the same MASTER_ADDR and MASTER_PORT: an address of "
                              "rank 0's machine that all can reach, and a free port",
    [MUSTER_ERR_DEVICE] = "run again with NCCL_DEBUG=WARN; give each rank a GPU of its own, and "
                          "name the network interface in NCCL_SOCKET_IFNAME; if multicast or "
                          "/dev/shm runs out, set MUSTER_GPU_LANES=group",
    [MUSTER_ERR_SYSTEM] = "supply what is named above; for memory, open files or threads, "
                          "raise the limit that `ulimit -a` shows",
};

typedef struct finding {
    const char *level; /* "info", "warning" or "problem" */
    const char *topic;
    const char *text;
    const char *cure; /* NULL for mere information */
    bool names_rank;
} finding;

enum { LONGEST_LINE = 2048 };

static void print_finding(const check *c, FILE *to, finding found) {
    fprintf(to, "%-10s ", found.topic);
    if (found.names_rank && c->host.size > 0)
        fprintf(to, "on rank %d: ", c->host.rank);
    cli_print_plain(to, found.text);
    if (found.cure)
        fprintf(to, "\n%-10s %s", "cure", found.cure);
    fputc('\n', to);
    fflush(to);
}

static void print_member(FILE *to, const char *key, const char *value) {
    fprintf(to, ", \"%s\": ", key);
    cli_print_quoted(to, value);
}

static void report(const check *c, finding found) {
    if (!c->json) {
        print_finding(c, stdout, found);
        return;
    }
    FILE *to = c->findings.stream;
    fprintf(to, ",\n    {\"rank\": %d", c->host.rank);
    print_member(to, "level", found.level);
    if (!found.cure)
        print_member(to, "topic", found.topic);
    print_member(to, "text", found.text);
    if (found.cure)
        print_member(to, "cure", found.cure);
    fputc('}', to);
    /* Also at once, as it never reaches rank 0 if the group fails. */
    if (found.cure)
        print_finding(c, stderr, found);
}

bool check_begin_report(check *c) {
    c->findings.stream = open_memstream(&c->findings.text, &c->findings.length);
    c->links.stream = open_memstream(&c->links.text, &c->links.length);
    return c->findings.stream && c->links.stream;
}

#define FORMAT_INTO(text, format)                         \
    do {                                                  \
        va_list arguments;                                \
        va_start(arguments, format);                      \
        vsnprintf(text, sizeof(text), format, arguments); \
        va_end(arguments);                                \
    } while (0)

void check_say(const check *c, const char *topic, const char *format, ...) {
    if (c->host.rank != 0)
        return;
    char text[LONGEST_LINE];
    FORMAT_INTO(text, format);
    report(c, (finding){"info", topic, text, NULL, false});
}

void check_say_as_rank(const check *c, const char *topic, const char *text) {
    report(c, (finding){"info", topic, text, NULL, true});
}

void check_warn(check *c, const char *cure, const char *format, ...) {
    char text[LONGEST_LINE];
    FORMAT_INTO(text, format);
    report(c, (finding){"warning", "WARNING", text, cure, true});
    c->warnings++;
}

void check_warn_of_job(check *c, const char *cure, const char *format, ...) {
    char text[LONGEST_LINE];
    FORMAT_INTO(text, format);
    report(c, (finding){"warning", "WARNING", text, cure, false});
    c->warnings++;
}

void check_problem(check *c, const char *what, const char *cure) {
    report(c, (finding){"problem", "PROBLEM", what, cure, true});
    c->problems++;
}

void check_failure(check *c, const bench_job *job, bench_status status) {
    const char *cure = job->code < sizeof cures / sizeof cures[0] ? cures[job->code] : NULL;
    if (status == BENCH_WRONG)
        cure = "do not use these machines until their memory and network have been tested";
    check_problem(c, job->error, cure ? cure : "run again with MUSTER_LOG=debug for more");
}

void check_record_link(const check *c, const bench_job *job, const check_link *link) {
    if (!c->json)
        return;
    FILE *to = c->links.stream;
    fprintf(to, ",\n    {\"from\": %d, \"to\": %d", link->from, link->to);
    print_member(to, "memory", check_topic(job));
    print_member(to, "transport", link->transport);
    fprintf(to,
            ", \"same_machine\": %s, \"gb_per_s\": %.4g, \"usual_gb_per_s\": %.4g, \"slow\": %s}",
            link->is_local ? "true" : "false", link->bytes_per_second / 1e9, link->usual / 1e9,
            link->is_slow ? "true" : "false");
}

/* Gives rank 0 the other ranks' findings, after its own. */
static muster_status gather_findings(check *c) {
    muster_group *group = c->host.state;
    FILE *own = c->findings.stream;
    fflush(own);
    uint64_t length = c->host.rank == 0 ? 0 : c->findings.length;
    uint64_t total = 0;
    size_t *lengths = calloc(c->host.size, sizeof *lengths);
    muster_status status = muster_all_gather(group, &length, lengths, 1, MUSTER_U64, NULL);
    for (int rank = 0; lengths && rank < c->host.size; rank++)
        total += lengths[rank];
    char *all = c->host.rank == 0 ? malloc(total + 1) : NULL;
    if (status == MUSTER_OK)
        status = muster_gather_v(group, c->findings.text, all, lengths, MUSTER_U8, 0, NULL);
    if (status == MUSTER_OK && all)
        fwrite(all, 1, total, own);
    free(all);
    free(lengths);
    return status;
}

static bench_status collect(check *c) {
    int32_t counts[] = {c->problems, c->warnings};
    BENCH_TRY(bench_muster_check(&c->host, muster_all_reduce(c->host.state, counts, counts, 2,
                                                             MUSTER_I32, MUSTER_SUM, NULL)));
    c->problems = counts[0];
    c->warnings = counts[1];
    return c->json ? bench_muster_check(&c->host, gather_findings(c)) : BENCH_OK;
}

static void print_list(const char *key, check_json_list *list) {
    fflush(list->stream);
    printf(",\n  \"%s\": [%s\n  ]", key, list->length > 0 ? list->text + strlen(",") : "");
}

static void print_json(check *c) {
    printf(
        "{\n  \"version\": \"%s\",\n  \"passed\": %s,\n  \"problems\": %d,\n  \"warnings\": %d,\n"
        "  \"ranks\": %d,\n  \"hosts\": [",
        muster_version(), c->problems ? "false" : "true", c->problems, c->warnings, c->host.size);
    for (int rank = 0; c->host_names && rank < c->host.size; rank++) {
        fputs(rank ? ",\n    " : "\n    ", stdout);
        cli_print_quoted(stdout, c->host_names[rank]);
    }
    fputs("\n  ]", stdout);
    print_list("findings", &c->findings);
    print_list("links", &c->links);
    puts("\n}");
    fflush(stdout);
}

static void free_list(check_json_list *list) {
    fclose(list->stream);
    free(list->text);
}

bool check_end_report(check *c, bench_status status) {
    if (status == BENCH_OK)
        status = collect(c);
    if (status != BENCH_OK)
        check_failure(c, &c->host, status);
    if (c->json && c->host.rank == 0)
        print_json(c);
    else if (c->problems > 0 || c->warnings == 0)
        check_say(c, "result", "%s", c->problems ? "FAILED" : "no problem found");
    else
        check_say(c, "result", "no problem found, but see the %d warning%s", c->warnings,
                  c->warnings == 1 ? "" : "s");
    /* A launcher ends the job when one rank fails, which must not cut rank 0 short. */
    if (status == BENCH_OK)
        muster_barrier(c->host.state, NULL);
    bench_close(&c->host, status != BENCH_OK);
    free_list(&c->findings);
    free_list(&c->links);
    free(c->host_names);
    return c->problems == 0;
}
