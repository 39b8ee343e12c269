/* muster_metrics: the reports of muster_inspect, in Prometheus's text format. */
#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"

#include <inttypes.h>
#include <string.h>

typedef enum metric {
    COLLECTIVES,
    TRANSFERS,
    BYTES,
    FAILURES,
    UP,
    PENDING,
    COMPARED,
    TIMES_LAST,
    COST,
    STRAGGLER,
    METRIC_COUNT
} metric;

static const struct {
    const char *name;
    const char *type;
    const char *help;
} metrics[METRIC_COUNT] = {
    [COLLECTIVES] = {"collectives_total", "counter", "Collectives that the rank has posted."},
    [TRANSFERS] = {"transfers_total", "counter", "Sends and receives that the rank has posted."},
    [BYTES] = {"bytes_total", "counter", "Bytes in the larger buffer of each operation."},
    [FAILURES] = {"failed_operations_total", "counter", "Operations that have failed."},
    [UP] = {"up", "gauge", "1 if the rank answers and its group is intact."},
    [PENDING] = {"pending_seconds", "gauge", "The age of the operation that the rank waits in."},
    [COMPARED] = {"compared_collectives_total", "counter",
                  "Collectives whose arrivals were timed."},
    [TIMES_LAST] = {"arrived_last_total", "counter", "Those to which the rank came last."},
    [COST] = {"caused_wait_seconds_total", "counter",
              "How long the others waited for it in those."},
    [STRAGGLER] = {"straggler_share", "gauge",
                   "For a straggler, the share of the others' time that it costs; else 0."}};

/* The format knows only three escapes, and must be UTF-8. JSON's escapes give valid text, and all
 * but its backslashes and quotes then stay as they are written. */
static void add_label(mu_text *text, const char *name, const char *value) {
    char quoted[1024];
    mu_text json = MU_TEXT(quoted);
    mu_text_add_quoted(&json, value);
    mu_text_add(text, "%s=", name);
    for (const char *at = quoted; *at; at++) {
        bool is_shared = *at == '\\' && strchr("\\\"n", at[1]);
        mu_text_add(text, *at == '\\' && !is_shared ? "\\%c" : "%c", *at);
        if (is_shared)
            mu_text_add(text, "%c", *++at);
    }
    mu_text_add(text, ",");
}

/* Without floating point, as the program's locale might write a comma. */
static void add_sample(mu_buffer *families, metric which, const char *labels, uint64_t value,
                       int decimals) {
    char line[4096];
    mu_text text = MU_TEXT(line);
    uint64_t unit = 1;
    for (int i = 0; i < decimals; i++)
        unit *= 10;
    if (families[which].length == 0)
        mu_text_add(&text, "# HELP muster_%s %s\n# TYPE muster_%s %s\n", metrics[which].name,
                    metrics[which].help, metrics[which].name, metrics[which].type);
    mu_text_add(&text, "muster_%s{%s} %" PRIu64, metrics[which].name, labels, value / unit);
    if (decimals > 0)
        mu_text_add(&text, ".%0*" PRIu64, decimals, value % unit);
    mu_text_add(&text, "\n");
    mu_buffer_append(&families[which], line, text.length);
}

static bool is_in(const char *state, const char *states) {
    return *state && strstr(states, state);
}

static void add_rank(const muster_rank_report *report, void *families) {
    char labels[3072];
    mu_text text = MU_TEXT(labels);
    add_label(&text, "group", *report->description ? report->description : report->group);
    add_label(&text, "host", report->host);
    mu_text_add(&text, "group_id=\"%016" PRIx64 "\",rank=\"%d\"", report->group_id,
                report->job_rank);
    add_sample(families, UP, labels, is_in(report->state, "forming idle waiting stuck"), 0);
    /* A counter that is not known is left out, since 0 would read as a restart. */
    if (is_in(report->state, "forming idle waiting failed")) {
        bool waits = is_in(report->state, "forming waiting");
        add_sample(families, COLLECTIVES, labels, report->collectives, 0);
        add_sample(families, TRANSFERS, labels, report->transfers, 0);
        add_sample(families, BYTES, labels, report->bytes, 0);
        add_sample(families, FAILURES, labels, report->failures, 0);
        add_sample(families, PENDING, labels, waits ? MU_MAX(report->elapsed_ms, 0) : 0, 3);
    }
    add_sample(families, COMPARED, labels, report->lateness.compared, 0);
    add_sample(families, TIMES_LAST, labels, report->lateness.times_last, 0);
    add_sample(families, COST, labels, report->lateness.cost_ns, 9);
    add_sample(families, STRAGGLER, labels, (uint64_t)(report->lateness.share * 1000), 3);
}

muster_status muster_metrics(int pid, void (*write)(const char *text, size_t length, void *arg),
                             void *arg) {
    mu_buffer families[METRIC_COUNT] = {{0}};
    if (!write)
        return mu_error(MUSTER_ERR_INVALID, "metrics needs a function to write with");
    muster_status status = muster_inspect(pid, add_rank, families);
    for (int i = 0; i < METRIC_COUNT && status == MUSTER_OK; i++)
        status = families[i].failed ? mu_out_of_memory() : MUSTER_OK;
    for (int i = 0; i < METRIC_COUNT; i++) {
        if (status == MUSTER_OK && families[i].length > 0)
            write(families[i].data, families[i].length, arg);
        mu_buffer_free(&families[i]);
    }
    return status;
}
