#include "run/cluster.h"

#include "common/text.h"
#include "run/system.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { POLL_MS = 50, DEFAULT_TIMEOUT_MS = 600000, MOST_NODES_LISTED = 16 };

__attribute__((format(printf, 1, 2))) static run_key key_of(const char *format, ...) {
    run_key made;
    char *rest = stpcpy(made.text, "muster/run/");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, (size_t)(made.text + sizeof made.text - rest), format, arguments);
    va_end(arguments);
    return made;
}

run_key run_cluster_key(const run_cluster *cluster, const char *format, ...) {
    char name[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    return key_of("%" PRIx64 "/%s", cluster->job_id, name);
}

muster_status run_cluster_fetch(const run_cluster *cluster, run_key key, char *text,
                                size_t capacity) {
    void *value = NULL;
    muster_status status = muster_store_get(cluster->store, key.text, 0, &value, &(size_t){0});
    snprintf(text, capacity, "%s", value ? (const char *)value : "");
    muster_store_free(value);
    return status;
}

muster_status run_cluster_set_if_absent(const run_cluster *cluster, run_key key, const char *text) {
    void *held = NULL;
    muster_status status = muster_store_compare_set(cluster->store, key.text, NULL, 0, text,
                                                    strlen(text), &held, &(size_t){0});
    muster_store_free(held);
    return status;
}

muster_status run_cluster_write_failure(const run_cluster *cluster, const run_failure *failure) {
    char line[sizeof failure->text + 32];
    snprintf(line, sizeof line, "%d on node %d, %s", failure->status, cluster->options->node_rank,
             failure->text);
    return run_cluster_set_if_absent(cluster, run_cluster_key(cluster, "failure"), line);
}

muster_status run_cluster_read_failure(const run_cluster *cluster, run_failure *failure) {
    char line[sizeof failure->text + 32];
    char *text = NULL;
    muster_status status =
        run_cluster_fetch(cluster, run_cluster_key(cluster, "failure"), line, sizeof line);
    if (status != MUSTER_OK)
        return status;
    long number = strtol(line, &text, 10);
    failure->status = number > 0 && number <= UINT8_MAX ? (int)number : EXIT_FAILURE;
    snprintf(failure->text, sizeof failure->text, "%s", text + (*text == ' '));
    return MUSTER_OK;
}

bool run_cluster_has_joined(const run_cluster *cluster, int rank, int restart_count) {
    run_key key = key_of("joined/%d/%d", rank, restart_count);
    const char *name = key.text;
    return muster_store_wait(cluster->store, &name, 1, 0) == MUSTER_OK;
}

/* ---- Forming ---- */

static bool is_ok(run_cluster *cluster, muster_status status) {
    cluster->is_cut_off |= status > MUSTER_PENDING;
    return status == MUSTER_OK;
}

/* Gives -1 once the store is lost. */
static int64_t add(run_cluster *cluster, run_key counter, int64_t amount) {
    int64_t total = -1;
    if (!cluster->is_cut_off)
        is_ok(cluster, muster_store_add(cluster->store, counter.text, amount, &total));
    return total;
}

static bool appears(run_cluster *cluster, run_key awaited, int wait_ms) {
    const char *name = awaited.text;
    return !cluster->is_cut_off &&
           is_ok(cluster, muster_store_wait(cluster->store, &name, 1, wait_ms));
}

/* While the job forms, a request may wait out a pause of node 0. Later it must fail soon, so that
 * the silence is noticed. A handle has one timeout, so there are two. */
static muster_status connect_twice(run_cluster *cluster, const char *address, int64_t deadline) {
    muster_status status = muster_store_connect(address, 0, &cluster->store);
    if (status != MUSTER_OK)
        return status;
    do {
        status = muster_store_connect(address, RUN_REQUEST_MS, &cluster->running_store);
    } while (status == MUSTER_ERR_TIMEOUT && run_now_ms() < deadline);
    return status;
}

static bool open_store(run_cluster *cluster, int64_t deadline) {
    const run_options *options = cluster->options;
    const char *host = options->rendezvous;
    int length = (int)(strrchr(host, ':') - host);
    int brackets = length > 2 && *host == '[';
    char address[sizeof cluster->host + 32];
    snprintf(cluster->host, sizeof cluster->host, "%.*s", length - 2 * brackets, host + brackets);
    /* The other machines call this one something else. */
    bool opens_up =
        options->nodes > 1 && options->node_rank == 0 && !strcasecmp(cluster->host, "localhost");
    snprintf(address, sizeof address, "tcp://%s%s", opens_up ? "0.0.0.0" : "",
             opens_up ? host + length : host);
    if (options->nodes > 1 && cli_parse_integer(host + length + 1, 0, 0, &(int64_t){0}))
        return run_say("--rendezvous needs a port above 0, for the other machines to know it");
    muster_status status = options->node_rank == 0 ? muster_store_serve(address, &cluster->store)
                                                   : connect_twice(cluster, address, deadline);
    cluster->port = muster_store_port(cluster->store);
    return status == MUSTER_OK || run_say("%s", muster_last_error());
}

static bool give_up(run_cluster *cluster, run_failure *failure) {
    failure->status = EXIT_FAILURE;
    if (cluster->is_cut_off)
        return run_say("%s", muster_last_error());
    run_say("%s", failure->text);
    run_cluster_write_failure(cluster, failure);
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
        if (!cluster->is_cut_off && is_ok(cluster, run_cluster_read_failure(cluster, &failure)))
            return give_up(cluster, &failure);
        if (cluster->is_cut_off || run_now_ms() > deadline) {
            list_missing_nodes(cluster, &failure);
            return give_up(cluster, &failure);
        }
    }
    *rank = (int)add(cluster, key_of("first/%d", node), 0);
    return *rank >= 0 || give_up(cluster, &failure);
}

/* Node 0 writes the job's id before its number of machines, so whoever sees that has both. */
static bool learn_job_id(run_cluster *cluster, int64_t deadline) {
    const run_options *options = cluster->options;
    if (options->node_rank == 0) {
        add(cluster, key_of("id"), (int64_t)(run_unique_number() >> 1));
        add(cluster, key_of("nodes"), options->nodes);
    }
    while (!appears(cluster, key_of("nodes"), 4 * POLL_MS)) {
        if (cluster->is_cut_off || run_now_ms() > deadline)
            return run_say("the store at %s is not that of a `muster run`", options->rendezvous);
    }
    cluster->job_id = add(cluster, key_of("id"), 0);
    return true;
}

static bool enrol(run_cluster *cluster) {
    const run_options *options = cluster->options;
    run_failure failure;
    if (add(cluster, key_of("node/%d", options->node_rank), 1) != 1) {
        sprintf(failure.text, "--node-rank %d is taken twice", options->node_rank);
        /* A job that has started is not to be stopped by a stray launcher. */
        return appears(cluster, key_of("first/%d", options->nodes), 0) ? run_say("%s", failure.text)
                                                                       : give_up(cluster, &failure);
    }
    int nodes = (int)add(cluster, key_of("nodes"), 0);
    sprintf(failure.text, "node 0 has --nnodes %d, node %d has --nnodes %d", nodes,
            options->node_rank, options->nodes);
    return nodes == options->nodes || give_up(cluster, &failure);
}

/* Each machine learns its first rank from the one before, so they need not have equally many. */
bool run_cluster_form(run_cluster *cluster, const run_options *options) {
    *cluster = (run_cluster){.options = options, .world_size = options->ranks};
    cluster->has_spares = options->spares > 0;
    int64_t deadline = run_now_ms() + run_setting_ms("MUSTER_TIMEOUT_MS", DEFAULT_TIMEOUT_MS);
    int node = options->node_rank;
    if (!open_store(cluster, deadline))
        return false;
    if (options->nodes == 1)
        return true;
    if (!learn_job_id(cluster, deadline) || !enrol(cluster) ||
        (node > 0 && !await_first_rank(cluster, node, deadline, &cluster->first_rank)))
        return false;
    cluster->spares_before = (int)add(cluster, key_of("spares"), options->spares) - options->spares;
    add(cluster, key_of("first/%d", node + 1), cluster->first_rank + options->ranks);
    if (!await_first_rank(cluster, options->nodes, deadline, &cluster->world_size))
        return false;
    cluster->has_spares |= add(cluster, key_of("spares"), 0) > 0;
    if (node > 0) {
        muster_store_close(cluster->store);
        cluster->store = cluster->running_store;
        cluster->running_store = NULL;
    }
    return true;
}

int run_cluster_rank(const run_cluster *cluster, int local_rank) {
    int spare = local_rank - cluster->options->ranks;
    return spare < 0 ? cluster->first_rank + local_rank
                     : cluster->world_size + cluster->spares_before + spare;
}

void run_cluster_close(run_cluster *cluster) {
    muster_store_close(cluster->store);
    muster_store_close(cluster->running_store);
    cluster->store = cluster->running_store = NULL;
}
