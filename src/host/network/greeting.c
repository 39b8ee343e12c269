/* A greeting holds a rank's UCX address, or why it has none. Each of a pair sends one, on first
 * need or in answer to the other's. A farewell gets its answer here too. */
#include "base/error.h"
#include "host/network/remote_state.h"

#include <stdlib.h>

enum { ADDRESS, OBSTACLE, LEAVE };

static void say(mu_remote *remote, int rank, char type, const void *data, size_t length) {
    char *note = malloc(1 + length);
    if (!note) {
        mu_remote_fault(remote, "out of memory");
        return;
    }
    note[0] = type;
    memcpy(note + 1, data, length);
    mu_health_send(remote->health, rank, MU_TOPIC_UCX, note, 1 + length);
    free(note);
}

static char *keep(mu_remote *remote, const void *data, size_t length) {
    char *copy = calloc(1, length + 1);
    if (copy)
        memcpy(copy, data, length);
    else
        mu_remote_fault(remote, "out of memory");
    return copy;
}

static void greet(mu_remote *remote, int rank) {
    size_t length = strlen(remote->obstacle);
    const void *data = remote->ucx ? mu_ucx_address(remote->ucx, &length) : remote->obstacle;
    say(remote, rank, remote->ucx ? ADDRESS : OBSTACLE, data, length);
    remote->peers[rank].greeted = true;
}

static void connect_to(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    peer->connected = mu_ucx_connect(remote->ucx, rank, peer->address) == MUSTER_OK;
    free(peer->address);
    peer->address = NULL;
    mu_watcher_note_work(&remote->watcher);
    if (!peer->connected) {
        const char *cause = muster_last_error();
        peer->obstacle = keep(remote, cause, strlen(cause));
        say(remote, rank, OBSTACLE, cause, strlen(cause));
    } else if (!peer->knocked) {
        remote->wire.put(&remote->wire, rank, &(mu_frame){.type = MU_FRAME_KNOCK}, NULL);
    }
}

void mu_greeting_want(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (remote->closing || peer->leaving)
        return;
    peer->wanted = true;
    if (!remote->tried_ucx) {
        mu_watcher_start(remote);
        return;
    }
    if (!peer->greeted)
        greet(remote, rank);
    /* If both ends dial at once and one of them then fails, UCX 1.13 can abort the other. */
    bool its_turn = remote->ledger->rank < rank || peer->knocked;
    if (remote->ucx && peer->address && !peer->obstacle && its_turn)
        connect_to(remote, rank);
}

void mu_greeting_let_go(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (!peer->owed_leave || peer->moving > 0)
        return;
    peer->owed_leave = false;
    say(remote, rank, LEAVE, "", 0);
}

static void read_note(mu_remote *remote, int rank, const char *note, size_t length) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (note[0] == LEAVE) {
        peer->let_us_go = true;
        return;
    }
    char **kept = note[0] == ADDRESS ? &peer->address : &peer->obstacle;
    if (!peer->connected && !*kept) {
        *kept = keep(remote, note + 1, length - 1);
        mu_greeting_want(remote, rank);
    }
}

void mu_greeting_receive(void *arg, int peer, const void *data, size_t length) {
    mu_remote *remote = arg;
    mu_ledger_lock(remote->ledger);
    if (!remote->halted && length > 0)
        read_note(remote, peer, data, length);
    mu_remote_settle_and_unlock(remote);
}
