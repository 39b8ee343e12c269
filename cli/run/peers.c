#include "run/peers.h"

#include "run/system.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ROUND_MS = 100,
    FINISH_POLL_MS = 10,
    NOTICE_AFTER_MS = 2000,
    SHORTEST_SILENCE_LIMIT_MS = 3000,
    DEFAULT_LIVENESS_MS = 10000,
};

enum { FINISHED = 1, SUCCEEDED = 2, LEFT = 4 };
enum { NO_NODE = -1, SEVERAL_NODES = -2 };

/* Of one machine or, if node 0 wrote it, of the whole job. */
typedef struct state {
    int64_t beat;
    int flags;
    int busy_node; /* the one that still has members of the job, NO_NODE or SEVERAL_NODES */
} state;

typedef struct run_peer {
    state latest;
    int64_t silent_ms;
} run_peer;

typedef struct notice {
    char text[192];
} notice;

/* What only the thread knows. */
typedef struct exchange {
    run_peers *peers;
    const run_cluster *cluster;
    int node;
    int64_t silence_limit_ms;
    int64_t beat;
    int64_t watched_at;
    bool has_failed;  /* a request of this round has, and the rest are skipped */
    run_failure loss; /* of a launcher */
    bool has_lost_a_peer;
    bool is_failure_sent;
    run_report unsent; /* empty: none */
    int reports_heard;
} exchange;

static void set_once(run_shared_failure *shared, const run_failure *failure) {
    if (shared->is_set)
        return;
    shared->failure = *failure;
    shared->is_set = true;
}

/* ---- Requests ---- */

static bool is_ok(exchange *self, muster_status status) {
    self->has_failed |= status > MUSTER_PENDING;
    return status == MUSTER_OK;
}

static bool fetch(exchange *self, run_key key, char *text, size_t capacity) {
    return !self->has_failed && is_ok(self, run_cluster_fetch(self->cluster, key, text, capacity));
}

static void read_state(exchange *self, int node, state *latest) {
    char text[64];
    char *rest = text;
    if (!fetch(self, run_cluster_key(self->cluster, "state/%d", node), text, sizeof text))
        return;
    latest->beat = strtoll(rest, &rest, 10);
    latest->flags = (int)strtol(rest, &rest, 10);
    latest->busy_node = (int)strtol(rest, &rest, 10);
}

static void write_state(exchange *self, state own) {
    char text[64];
    run_key key = run_cluster_key(self->cluster, "state/%d", self->node);
    snprintf(text, sizeof text, "%" PRId64 " %d %d", own.beat, own.flags, own.busy_node);
    if (!self->has_failed)
        is_ok(self, muster_store_set(self->cluster->store, key.text, text, strlen(text)));
}

static void swap_failures(exchange *self) {
    run_peers *peers = self->peers;
    const run_failure *own = peers->own_failure.is_set ? &peers->own_failure.failure : &self->loss;
    run_failure first;
    if (own->status != 0 && !self->is_failure_sent && !self->has_failed)
        self->is_failure_sent = is_ok(self, run_cluster_write_failure(self->cluster, own));
    if (!self->has_failed && is_ok(self, run_cluster_read_failure(self->cluster, &first)))
        set_once(&peers->first_failure, &first);
}

/* The reports form a list in the store. If another launcher takes the free slot first, this one
 * reads that report and tries the next slot. */
static void swap_reports(exchange *self) {
    run_peers *peers = self->peers;
    for (;; self->reports_heard++) {
        run_key slot = run_cluster_key(self->cluster, "report/%d", self->reports_heard);
        run_report heard = {0};
        bool has_unsent = *self->unsent.text ||
                          read(peers->outgoing_reports[0], &self->unsent, sizeof self->unsent) > 0;
        if (has_unsent && !self->has_failed)
            is_ok(self, run_cluster_set_if_absent(self->cluster, slot, self->unsent.text));
        if (!fetch(self, slot, heard.text, sizeof heard.text) ||
            write(peers->incoming_reports[1], &heard, sizeof heard) < 0)
            return;
        if (strcmp(heard.text, self->unsent.text) == 0)
            self->unsent = (run_report){0};
    }
}

/* ---- Silence ---- */

static bool is_lost(const exchange *self, const run_peer *peer) {
    return peer->silent_ms >= self->silence_limit_ms;
}

/* The supervisor prints it, since a full stderr must not stop this launcher's beats. */
static void notify(exchange *self, const char *before, int node, const char *after) {
    notice line = {0};
    snprintf(line.text, sizeof line.text, "%s the launcher of node %d%s", before, node, after);
    if (write(self->peers->notices[1], &line, sizeof line) < 0)
        return; /* the pipe is full of them */
}

static void on_loss(exchange *self, int node) {
    self->has_lost_a_peer = true;
    if (self->peers->watched[node].latest.flags & FINISHED)
        return; /* its outcome is known */
    if (self->cluster->options->keep_going) {
        notify(self, "going on without", node, ", which is still silent");
    } else if (self->loss.status == 0) {
        self->loss.status = EXIT_FAILURE;
        snprintf(self->loss.text, sizeof self->loss.text,
                 "the launcher of node %d is dead, frozen or cut off: it was silent for %.0f s",
                 node, (double)self->silence_limit_ms / 1000);
        set_once(&self->peers->first_failure, &self->loss);
    }
}

static void watch(exchange *self, int node, int64_t elapsed_ms) {
    run_peer *peer = &self->peers->watched[node];
    run_peer before = *peer;
    if (peer->latest.flags & LEFT)
        return;
    read_state(self, node, &peer->latest);
    peer->silent_ms = peer->latest.beat != before.latest.beat ? 0 : peer->silent_ms + elapsed_ms;
    bool was_missed = before.silent_ms >= NOTICE_AFTER_MS;
    bool is_missed = peer->silent_ms >= NOTICE_AFTER_MS;
    if (is_missed && !was_missed)
        notify(self, "lost contact with", node, "; trying again");
    if (was_missed && !is_missed)
        notify(self, "regained contact with", node, "");
    if (is_lost(self, peer) && !is_lost(self, &before))
        on_loss(self, node);
}

/* A round that took longer than it can means that this launcher was paused itself. That time is not
 * held against the others. */
static int64_t time_since_last_watch(exchange *self) {
    int64_t now = run_now_ms();
    int64_t elapsed_ms = now - self->watched_at;
    bool waited_for_node_0 = self->node > 0 && self->has_failed;
    int64_t most_ms = 4 * ROUND_MS + (waited_for_node_0 ? RUN_REQUEST_MS : 0);
    self->watched_at = now;
    return elapsed_ms < most_ms ? elapsed_ms : most_ms;
}

/* ---- A round ---- */

/* The state of two sets of machines together. */
static state merge(state a, state b) {
    a.flags = (a.flags & b.flags) | ((a.flags | b.flags) & SUCCEEDED);
    if (b.busy_node != NO_NODE)
        a.busy_node = a.busy_node == NO_NODE ? b.busy_node : SEVERAL_NODES;
    return a;
}

/* Node 0 gets the state of all other machines, and they get that of the whole job. A lost machine
 * counts as one that has left. */
static state watch_others(exchange *self) {
    state others = {.flags = FINISHED | LEFT, .busy_node = NO_NODE};
    int64_t elapsed_ms = time_since_last_watch(self);
    int end = self->node == 0 ? self->cluster->options->nodes : 1;
    self->has_failed = false;
    for (int node = self->node == 0 ? 1 : 0; node < end; node++) {
        watch(self, node, elapsed_ms);
        if (!is_lost(self, &self->peers->watched[node]))
            others = merge(others, self->peers->watched[node].latest);
        others.flags |= self->peers->watched[node].latest.flags & SUCCEEDED;
    }
    return others;
}

/* Gives whether this launcher may leave, which node 0 does last, as it has the store.
 *
 * The order matters. A launcher writes its failure before it says that it has finished, and reads
 * failures after it has seen that all have finished, so it never leaves with one unread. */
static bool run_round(exchange *self) {
    run_peers *peers = self->peers;
    bool must_stop = peers->must_stop;
    bool is_finished = peers->is_finished;
    state own = {.beat = ++self->beat,
                 .flags = (is_finished ? FINISHED : 0) | (peers->has_success ? SUCCEEDED : 0),
                 .busy_node = peers->is_idle ? NO_NODE : self->node};
    state others = watch_others(self);
    swap_failures(self);
    bool knows_outcome =
        peers->first_failure.is_set || (!self->has_failed && (others.flags & FINISHED));
    swap_reports(self);
    bool is_released = (others.flags & LEFT) ? knows_outcome || self->has_lost_a_peer
                                             : knows_outcome && self->node > 0;
    bool leaves = must_stop || (is_finished && is_released);
    if (self->node == 0)
        own = merge(own, others);
    else if (leaves)
        own.flags |= LEFT;
    write_state(self, own);
    peers->is_cut_off = self->has_failed;
    peers->others_are_idle = others.busy_node == NO_NODE || others.busy_node == self->node;
    peers->others_have_success = others.flags & SUCCEEDED;
    return leaves;
}

/* The limit is above the ranks' own, so that they report a lost machine first. */
static int64_t silence_limit_ms(void) {
    int64_t limit_ms = 2 * run_setting_ms("MUSTER_LIVENESS_MS", DEFAULT_LIVENESS_MS);
    return limit_ms > SHORTEST_SILENCE_LIMIT_MS ? limit_ms : SHORTEST_SILENCE_LIMIT_MS;
}

static void *run(void *arg) {
    run_peers *peers = arg;
    exchange self = {.peers = peers,
                     .cluster = peers->cluster,
                     .node = peers->cluster->options->node_rank,
                     .silence_limit_ms = silence_limit_ms(),
                     .watched_at = run_now_ms()};
    while (!run_round(&self))
        run_sleep_ms(ROUND_MS);
    peers->is_done = true;
    return NULL;
}

/* ---- For the supervisor ---- */

static bool open_pipe(int ends[2]) {
    return pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0;
}

bool run_peers_start(run_peers *peers, const run_cluster *cluster) {
    int nodes = cluster->options->nodes;
    peers->cluster = cluster;
    peers->others_are_idle = nodes == 1;
    if (nodes == 1)
        return true;
    peers->watched = calloc(nodes, sizeof *peers->watched);
    if (peers->watched && open_pipe(peers->outgoing_reports) &&
        open_pipe(peers->incoming_reports) && open_pipe(peers->notices)) {
        for (int node = 0; node < nodes; node++)
            peers->watched[node].latest.busy_node = node;
        errno = pthread_create(&peers->thread, NULL, run, peers);
        peers->is_started = errno == 0;
    }
    return peers->is_started || run_say("cannot keep in touch with the other launchers: %m");
}

void run_peers_print_notices(run_peers *peers) {
    for (notice line; peers->is_started && read(peers->notices[0], &line, sizeof line) > 0;)
        run_say("%s", line.text);
}

void run_peers_tell_failure(run_peers *peers, const run_failure *failure) {
    set_once(&peers->own_failure, failure);
}

bool run_peers_hear_failure(run_peers *peers, run_failure *failure) {
    if (!peers->first_failure.is_set)
        return false;
    *failure = peers->first_failure.failure;
    return true;
}

void run_peers_tell_report(run_peers *peers, const run_report *report) {
    if (peers->is_started && write(peers->outgoing_reports[1], report, sizeof *report) < 0)
        run_say("cannot tell the other launchers of a lost rank: %m");
}

bool run_peers_hear_report(run_peers *peers, run_report *report) {
    return peers->is_started && read(peers->incoming_reports[0], report, sizeof *report) > 0;
}

bool run_peers_are_idle(run_peers *peers, bool is_idle_here) {
    peers->is_idle = is_idle_here;
    return is_idle_here && peers->others_are_idle;
}

bool run_peers_finish(run_peers *peers, bool has_success, int64_t most_ms) {
    int64_t start = run_now_ms();
    if (!peers->is_started)
        return has_success;
    peers->has_success = has_success;
    peers->is_idle = true;
    peers->is_finished = true;
    while (!peers->is_done && (most_ms < 0 || run_now_ms() - start < most_ms)) {
        run_sleep_ms(FINISH_POLL_MS);
        run_peers_print_notices(peers);
        for (run_report ignored; run_peers_hear_report(peers, &ignored);)
            continue;
    }
    peers->must_stop = true;
    pthread_join(peers->thread, NULL);
    run_peers_print_notices(peers);
    free(peers->watched);
    peers->is_started = false;
    return has_success || peers->others_have_success;
}
