/* What arrives on the control links of one rank of four, each on a machine of its own, without
 * UCX. That includes frames and greetings. The link that bears its own number is a stranger's.
 *
 * Each piece of input is a link's number with flags, a note's type, its length, how much of its
 * body is given, and that much. The rest of the body is zero. */
#include "fuzz.h"

#include "control/diagnosis.h"
#include "health/state.h"
#include "host/network/remote.h"

enum { SIZE = 4, OWN_RANK = 1, MOST_JOBS = 8 };
enum {
    CALLS_GROW = 0x08,
    WITHOUT_HEADER = 0x10,
    HANGS_UP = 0x20,
    CALLS_SHRINK = 0x40,
    TIME_PASSES = 0x80
};

typedef struct rank {
    mu_plane plane; /* without its thread and sockets */
    mu_ledger ledger;
    mu_health *health;
    mu_match *match;
    mu_remote *remote;
    mu_wire *wire;
    mu_op ops[3];
    char buffer[8];
    mu_connection *connections[SIZE];
    uint64_t serial;
} rank;

/* Jobs run on this thread, between pieces of input. */
static mu_job *jobs[MOST_JOBS];

__typeof__(mu_job_schedule) __wrap_mu_job_schedule;

bool __wrap_mu_job_schedule(mu_job *job) {
    for (int i = 0; i < MOST_JOBS; i++) {
        if (!jobs[i] || jobs[i] == job) {
            jobs[i] = job;
            break;
        }
    }
    return true;
}

static void run_jobs(void) {
    for (int i = 0; i < MOST_JOBS; i++) {
        mu_job *job = jobs[i];
        jobs[i] = NULL;
        if (job)
            job->run(job->arg);
    }
}

static bool dial(void *arg, mu_connection *connection, const mu_address *address) {
    rank *self = arg;
    int peer = mu_address_port(address) % SIZE;
    connection->refused = true;
    if (connection->peer->fruitless > 0 || self->serial > 0)
        return false;
    connection->handle = peer;
    self->connections[peer] = connection;
    return true;
}

static size_t discard(void *self, mu_connection *connection, const void *data, size_t length) {
    (void)self, (void)connection, (void)data;
    return length;
}

static void hang_up(void *arg, mu_connection *connection) {
    rank *self = arg;
    self->connections[connection->handle] = NULL;
}

static bool poll_host(void *arg) {
    rank *self = arg;
    return !mu_ledger_failure(&self->ledger) &&
           (self->wire->poll(self->wire) || mu_match_poll(self->match));
}

static void open_links(rank *self) {
    mu_health *health = self->health;
    mu_node *node = &self->plane.node;
    *node = (mu_node){.process = OWN_RANK, .network = {self, dial, discard, hang_up}};
    mu_node_init(node);
    for (int peer = 0; peer < SIZE; peer++) {
        health->peers[peer] = (mu_peer_info){mu_address_loopback(), .pid = 1 + peer,
                                             .machine = peer, .process = peer, .endpoint = peer};
        mu_address_set_port(&health->peers[peer].address, peer);
    }
    health->plane = &self->plane;
    health->met = true;
    mu_control *control = mu_health_lock(health);
    *control = (mu_control){.node = node,
                            .rank = OWN_RANK,
                            .size = SIZE,
                            .liveness_ns = 100 * MU_SECOND,
                            .peers = health->peers};
    mu_control_init(control);
    REQUIRE(mu_node_open_endpoint(node, OWN_RANK, control->liveness_ns));
    mu_control_attach(control);
    mu_control_meet(control);
    mu_links_open(control, 0);
    self->connections[OWN_RANK] = mu_connection_accepted(node, OWN_RANK);
    mu_health_unlock(health);
}

static void post(rank *self, mu_op *op, mu_kind kind, int peer, size_t bytes) {
    *op = (mu_op){.signature = {.kind = kind, .count = bytes},
                  .peer = peer,
                  .ledger = &self->ledger,
                  .timeout_ns = self->ledger.timeout_ns,
                  .host = {.op = op, .peer = peer, .data = self->buffer, .bytes = bytes}};
    mu_ledger_post(&self->ledger, op, 1);
    if (kind == MU_RECV)
        mu_match_recv(self->match, &op->host);
}

static void start(rank *self) {
    mu_ledger *ledger = &self->ledger;
    *ledger = (mu_ledger){.rank = OWN_RANK,
                          .size = SIZE,
                          .timeout_ns = 1000 * MU_SECOND,
                          .settings = {.liveness_ms = 1000000, .ucx_library = "/absent"}};
    REQUIRE(mu_ledger_init(ledger, NULL) == MUSTER_OK);
    REQUIRE(mu_health_create(ledger, &self->health) == MUSTER_OK);
    open_links(self);
    self->match = mu_match_create(ledger, self->health);
    REQUIRE(mu_remote_create(ledger, self->health, self->match, &self->remote) == MUSTER_OK);
    self->wire = mu_remote_begin(self->remote);
    ledger->host = (mu_engine){.self = self, .poll = poll_host};
    for (int peer = 0; peer < SIZE; peer++)
        mu_match_set_wire(self->match, peer, self->wire);
    post(self, &self->ops[0], MU_BARRIER, 0, 0);
    post(self, &self->ops[1], MU_RECV, 0, sizeof self->buffer);
    post(self, &self->ops[2], MU_RECV, MUSTER_ANY_RANK, 0);
    mu_inquiry_ask(mu_health_lock(self->health), 1);
    mu_health_unlock(self->health);
}

static void make_calls(mu_control *control, uint8_t flags) {
    if ((flags & CALLS_SHRINK) && control->shrink.state == MU_SHRINK_IDLE)
        mu_shrink_start(control, true, mu_control_now(control) + 500 * MU_SECOND);
    if ((flags & CALLS_GROW) && control->change.state == MU_CHANGE_IDLE) {
        mu_change_call(control);
        mu_change_grow(control, MU_NEVER);
    }
}

static void feed(rank *self, mu_bytes *input) {
    uint8_t flags = take_byte(input);
    int peer = flags % SIZE;
    struct {
        mu_note_header header;
        char body[UINT8_MAX];
    } note = {.header = {.type = take_byte(input),
                         .serial = ++self->serial,
                         .route = {peer, OWN_RANK, peer, OWN_RANK}}};
    note.header.length = take_byte(input);
    mu_bytes given = take_bytes(input, take_byte(input));
    memcpy(note.body, given.data, given.length);
    if (!(flags & WITHOUT_HEADER))
        given = (mu_bytes){(const char *)&note, sizeof note.header + note.header.length};
    mu_node *node = &self->plane.node;
    node->clock.paused_ns -= flags & TIME_PASSES ? 30 * MU_SECOND : 0;
    make_calls(mu_health_lock(self->health), flags);
    if (self->connections[peer])
        mu_connection_received(node, self->connections[peer], given.data, given.length);
    if (self->connections[peer] && (flags & HANGS_UP))
        mu_connection_ended(node, self->connections[peer], MU_HUNG_UP);
    mu_health_unlock(self->health);
}

/* This is what reads the peers' answers and proposals. */
static void conclude(rank *self) {
    mu_control *control = &self->health->control;
    char sentence[MU_VERDICT_CAPACITY];
    int survivors[SIZE], count = 0;
    mu_text text = MU_TEXT(sentence);
    mu_diagnose_mismatch(&text, control, 1, 1);
    for (size_t i = 0; i < MU_LENGTH(self->ops); i++) {
        mu_pending pending = mu_pending_of(&self->ops[i], 0);
        mu_diagnose_wait(&text, control, &pending.call, 1);
    }
    if (control->shrink.state > MU_SHRINK_RUNNING)
        mu_shrink_finish(control, 1, survivors, &count, &text);
}

FUZZ(input) {
    rank self = {0};
    start(&self);
    while (input.length > 0) {
        feed(&self, &input);
        run_jobs();
    }
    conclude(&self);
    mu_control_free(&self.health->control);
    self.health->plane = NULL;
    mu_node_free(&self.plane.node);
    memset((void *)jobs, 0, sizeof jobs);
    mu_remote_destroy(self.remote);
    mu_match_destroy(self.match);
    mu_health_destroy(self.health);
    mu_ledger_free(&self.ledger);
}
