#include "run/cluster.h"

#include "common/text.h"
#include "run/system.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum {
    REQUEST_MS = 5000,
    POLL_MS = 50,
    SILENCE_MS = 10000,
    DEFAULT_TIMEOUT_MS = 600000,
    MOST_NODES_LISTED = 16
};

typedef struct key {
    char text[64];
} key;

__attribute__((format(printf, 1, 2))) static key key_of(const char *format, ...) {
    key made;
    char *rest = stpcpy(made.text, "muster/run/");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, (size_t)(made.text + sizeof made.text - rest), format, arguments);
    va_end(arguments);
    return made;
}

static bool is_ok(run_cluster *cluster, muster_status status) {
    cluster->is_cut_off |= status > MUSTER_PENDING;
    return status == MUSTER_OK;
}

/* Gives -1 once the store is lost. */
static int64_t add(run_cluster *cluster, key counter, int64_t amount) {
    int64_t total = -1;
    if (!cluster->is_cut_off)
        is_ok(cluster, muster_store_add(cluster->store, counter.text, amount, &total));
    return total;
}

static bool appears(run_cluster *cluster, key awaited, int wait_ms) {
    const char *name = awaited.text;
    return !cluster->is_cut_off &&
           is_ok(cluster, muster_store_wait(cluster->store, &name, 1, wait_ms));
}

void run_cluster_tell_failure(run_cluster *cluster, const run_failure *failure) {
    char line[sizeof failure->text + 32];
    void *first = NULL;
    if (cluster->options->nodes == 1 || cluster->is_cut_off)
        return;
    snprintf(line, sizeof line, "%d on node %d, %s", failure->status, cluster->options->node_rank,
             failure->text);
    is_ok(cluster, muster_store_compare_set(cluster->store, key_of("failure").text, NULL, 0, line,
                                            strlen(line), &first, &(size_t){0}));
    muster_store_free(first);
}

static bool read_failure(run_cluster *cluster, run_failure *failure) {
    void *line = NULL;
    char *text = NULL;
    if (cluster->is_cut_off ||
        !is_ok(cluster,
               muster_store_get(cluster->store, key_of("failure").text, 0, &line, &(size_t){0})))
        return false;
    long status = strtol(line, &text, 10);
    failure->status = status > 0 && status <= UINT8_MAX ? (int)status : EXIT_FAILURE;
    snprintf(failure->text, sizeof failure->text, "%s", text + (*text == ' '));
    muster_store_free(line);
    return true;
}

bool run_cluster_hear_failure(run_cluster *cluster, run_failure *failure) {
    return cluster->options->nodes > 1 && add(cluster, key_of("beats"), 1) > 0 &&
           read_failure(cluster, failure);
}

/* ---- Forming ---- */

/* The library has refused a bad value by now. */
static int64_t forming_deadline(void) {
    const char *setting = getenv("MUSTER_TIMEOUT_MS");
    int64_t timeout_ms = DEFAULT_TIMEOUT_MS;
    if (setting)
        cli_parse_integer(setting, 1, INT64_MAX / 2, &timeout_ms);
    return run_now_ms() + timeout_ms;
}

static bool open_store(run_cluster *cluster) {
    const run_options *options = cluster->options;
    const char *host = options->rendezvous;
    int length = (int)(strrchr(host, ':') - host);
    int brackets = length > 2 && *host == '[';
    char address[sizeof cluster->host + 32];
    muster_store *patient = NULL;
    snprintf(cluster->host, sizeof cluster->host, "%.*s", length - 2 * brackets, host + brackets);
    snprintf(address, sizeof address, "tcp://%s", options->rendezvous);
    if (options->nodes > 1 && cli_parse_integer(host + length + 1, 0, 0, &(int64_t){0}))
        return run_say("--rendezvous needs a port above 0, for the other machines to know it");
    muster_status status = options->node_rank == 0 ? muster_store_serve(address, &cluster->store)
                                                   : muster_store_connect(address, 0, &patient);
    /* Once the store is there, no request may hold up the supervision for long. */
    if (patient)
        status = muster_store_connect(address, REQUEST_MS, &cluster->store);
    muster_store_close(patient);
    cluster->port = muster_store_port(cluster->store);
    return status == MUSTER_OK || run_say("%s", muster_last_error());
}

static bool give_up(run_cluster *cluster, run_failure *failure) {
    failure->status = EXIT_FAILURE;
    if (cluster->is_cut_off)
        return run_say("%s", muster_last_error());
    run_say("%s", failure->text);
    run_cluster_tell_failure(cluster, failure);
    if (cluster->options->node_rank == 0)
        run_sleep_ms(10 * POLL_MS); /* for the others to read it */
    return false;
}

static void list_missing_nodes(run_cluster *cluster, run_failure *failure) {
    size_t length = (size_t)sprintf(failure->text, "timed out waiting for node");
    for (int node = 0, listed = 0; node < cluster->options->nodes; node++) {
        if (listed < MOST_NODES_LISTED && !appears(cluster, key_of("node/%d", node), 0))
            length += (size_t)sprintf(failure->text + length, "%s %d", listed++ ? "," : "", node);
    }
}

static bool await_first_rank(run_cluster *cluster, int node, int64_t deadline, int *rank) {
    run_failure failure;
    while (!appears(cluster, key_of("first/%d", node), 4 * POLL_MS)) {
        if (read_failure(cluster, &failure))
            return give_up(cluster, &failure);
        if (cluster->is_cut_off || run_now_ms() > deadline) {
            list_missing_nodes(cluster, &failure);
            return give_up(cluster, &failure);
        }
    }
    *rank = (int)add(cluster, key_of("first/%d", node), 0);
    return *rank >= 0 || give_up(cluster, &failure);
}

static bool enrol(run_cluster *cluster, int64_t deadline) {
    const run_options *options = cluster->options;
    run_failure failure;
    if (add(cluster, key_of("node/%d", options->node_rank), 1) != 1) {
        sprintf(failure.text, "--node-rank %d is taken twice", options->node_rank);
        /* A job that has started is not to be stopped by a stray launcher. */
        return appears(cluster, key_of("first/%d", options->nodes), 0) ? run_say("%s", failure.text)
                                                                       : give_up(cluster, &failure);
    }
    if (options->node_rank == 0)
        add(cluster, key_of("nodes"), options->nodes);
    while (!appears(cluster, key_of("nodes"), 4 * POLL_MS)) {
        if (cluster->is_cut_off || run_now_ms() > deadline)
            return run_say("the store at %s is not that of a `muster run`", options->rendezvous);
    }
    int nodes = (int)add(cluster, key_of("nodes"), 0);
    sprintf(failure.text, "node 0 has --nnodes %d, node %d has --nnodes %d", nodes,
            options->node_rank, options->nodes);
    return nodes == options->nodes || give_up(cluster, &failure);
}

/* Each machine learns its first rank from the one before, so they need not have equally many. */
bool run_cluster_form(run_cluster *cluster, const run_options *options) {
    *cluster = (run_cluster){.options = options, .world_size = options->ranks};
    int64_t deadline = forming_deadline();
    int node = options->node_rank;
    if (!open_store(cluster))
        return false;
    if (options->nodes == 1)
        return true;
    if (!enrol(cluster, deadline) ||
        (node > 0 && !await_first_rank(cluster, node, deadline, &cluster->first_rank)))
        return false;
    add(cluster, key_of("first/%d", node + 1), cluster->first_rank + options->ranks);
    return await_first_rank(cluster, options->nodes, deadline, &cluster->world_size);
}

void run_cluster_close(run_cluster *cluster) {
    muster_store_close(cluster->store);
    cluster->store = NULL;
}

/* ---- Running ---- */

bool run_cluster_has_joined(run_cluster *cluster, int rank, int restart_count) {
    return appears(cluster, key_of("joined/%d/%d", rank, restart_count), 0);
}

bool run_cluster_is_idle(run_cluster *cluster, bool is_idle_here) {
    int change = is_idle_here - cluster->is_idle;
    cluster->is_idle = is_idle_here;
    if (cluster->options->nodes == 1 || (!is_idle_here && change == 0))
        return is_idle_here;
    int64_t idle_nodes = add(cluster, key_of("idle"), change);
    return is_idle_here && (idle_nodes < 0 || idle_nodes >= cluster->options->nodes);
}

void run_cluster_finish(run_cluster *cluster, int most_ms, run_failure *failure) {
    const run_options *options = cluster->options;
    if (options->nodes == 1)
        return;
    run_cluster_is_idle(cluster, true);
    add(cluster, key_of("finished"), 1);
    int64_t start = run_now_ms();
    int64_t heard_at = start;
    for (int64_t beats = 0; options->node_rank == 0; run_sleep_ms(POLL_MS)) {
        int64_t now = run_now_ms();
        int64_t latest = add(cluster, key_of("beats"), 0);
        heard_at = latest != beats ? now : heard_at;
        beats = latest;
        bool all_finished = add(cluster, key_of("finished"), 0) >= options->nodes;
        if (failure->status == 0)
            read_failure(cluster, failure);
        if (all_finished || now - heard_at > SILENCE_MS || (most_ms >= 0 && now - start > most_ms))
            return;
    }
}
