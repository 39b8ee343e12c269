/* What arrives on the control links of one rank of four, each on a machine of its own, without
 * UCX. That includes frames and greetings. The link that bears its own number is a stranger's.
 *
 * Each piece of input is a link's number with flags, a note's type, its length, how much of its
 * body is given, and that much. The rest of the body is zero. */
#include "fuzz.h"

#include "health/diagnosis.h"
#include "health/link.h"
#include "health/state.h"
#include "host/network/remote.h"

#include <unistd.h>

enum { SIZE = 4, OWN_RANK = 1, WITHOUT_HEADER = 0x10, HANGS_UP = 0x20, CALLS_SHRINK = 0x40 };

typedef struct rank {
    mu_ledger ledger;
    mu_health *health;
    mu_match *match;
    mu_remote *remote;
    mu_wire *wire;
    mu_op ops[3];
    char buffer[8];
    int far_ends[SIZE];
} rank;

static bool poll_host(void *arg) {
    rank *self = arg;
    return !mu_ledger_failure(&self->ledger) &&
           (self->wire->poll(self->wire) || mu_match_poll(self->match));
}

static void open_links(rank *self) {
    mu_links *links = &self->health->links;
    mu_card cards[SIZE];
    for (int peer = 0; peer < SIZE; peer++) {
        int ends[2];
        open_socket_pair(ends);
        cards[peer] = (mu_card){mu_address_loopback(), .pid = 1 + peer, .machine = peer};
        self->far_ends[peer] = ends[1];
        mu_link *link = mu_links_add(links, ends[0]);
        if (peer != OWN_RANK)
            mu_links_bind(links, link, peer);
    }
    mu_health_adopt_cards(self->health, cards);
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
    mu_inquiry_ask(self->health, 1);
}

static void feed(rank *self, mu_bytes *input) {
    uint8_t flags = take_byte(input);
    struct {
        mu_note_header header;
        char body[UINT8_MAX];
    } note = {.header.type = take_byte(input)};
    note.header.length = take_byte(input);
    mu_bytes given = take_bytes(input, take_byte(input));
    memcpy(note.body, given.data, given.length);
    int fd = self->far_ends[flags % SIZE];
    if (flags & WITHOUT_HEADER)
        send(fd, given.data, given.length, MSG_NOSIGNAL);
    else
        send(fd, &note, sizeof note.header + note.header.length, MSG_NOSIGNAL);
    if (flags & HANGS_UP)
        shutdown(fd, SHUT_WR);
    self->health->agreement.called |= (flags & CALLS_SHRINK) != 0;
    self->health->agreement.deadline = MU_NEVER;
}

static void take_turn(mu_health *health) {
    mu_links_serve(&health->links, 0, -1);
    mu_members_mend_ring(health);
    mu_agreement_step(health);
    mu_watchdog_look(health);
}

/* This is what reads the peers' answers. */
static void diagnose(rank *self) {
    char sentence[MU_VERDICT_CAPACITY];
    mu_text text = MU_TEXT(sentence);
    mu_diagnose_mismatch(&text, self->health, 1, 1);
    for (size_t i = 0; i < MU_LENGTH(self->ops); i++) {
        mu_call call = mu_call_of(&self->ops[i], 0);
        mu_diagnose_wait(&text, self->health, &call, 1);
    }
}

FUZZ(input) {
    rank self;
    start(&self);
    while (input.length > 0) {
        feed(&self, &input);
        take_turn(self.health);
    }
    diagnose(&self);
    for (int peer = 0; peer < SIZE; peer++)
        close(self.far_ends[peer]);
    mu_links_close(&self.health->links);
    mu_remote_destroy(self.remote);
    mu_match_destroy(self.match);
    mu_health_destroy(self.health);
    mu_ledger_free(&self.ledger);
}
