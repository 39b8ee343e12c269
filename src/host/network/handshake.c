/* Each of a pair sends the other its UCX address, or why it has none, on first need or in answer to
 * the other's. A rank that is closing gets its answer here too. */
#include "base/error.h"
#include "base/log.h"
#include "host/network/remote_state.h"
#include "host/ucx/limits.h"

#include <stdlib.h>

enum { ADDRESS, NO_ADDRESS, CLOSE_ACK, SLOW_PATH };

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

/* For this thread's last error. */
static void give_up_on(mu_remote *remote, int rank) {
    mu_error_set("on rank %d, %s", mu_ledger_own_job_rank(remote->ledger), muster_last_error());
    const char *cause = muster_last_error();
    free(remote->peers[rank].connect_error);
    remote->peers[rank].connect_error = keep(remote, cause, strlen(cause));
    say(remote, rank, NO_ADDRESS, cause, strlen(cause));
}

/* The peer may connect as soon as it has the address, so the room for that is checked now. */
static void send_address(mu_remote *remote, int rank) {
    size_t length = 0;
    remote->peers[rank].address_sent = true;
    if (!remote->ucx) {
        say(remote, rank, NO_ADDRESS, remote->start_error, strlen(remote->start_error));
    } else if (mu_ucx_check_room_for_connections(remote->connecting + 1) != MUSTER_OK) {
        give_up_on(remote, rank);
    } else {
        const void *address = mu_ucx_address(remote->ucx, &length);
        say(remote, rank, ADDRESS, address, length);
        remote->connecting++;
    }
}

static void connect_to(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    peer->connected = mu_ucx_connect(remote->ucx, rank, peer->address) == MUSTER_OK;
    free(peer->address);
    peer->address = NULL;
    remote->connecting--;
    mu_watcher_note_work(&remote->watch);
    if (!peer->connected)
        give_up_on(remote, rank);
    else if (!peer->said_hello)
        remote->wire.put(&remote->wire, rank, &(mu_frame){.type = MU_FRAME_HELLO}, NULL);
}

void mu_handshake_start(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (remote->closing || peer->closing)
        return;
    peer->wanted = true;
    if (remote->ucx_state != MU_UCX_TRIED) {
        mu_ucx_job_start(remote);
        return;
    }
    if (!peer->address_sent)
        send_address(remote, rank);
    /* If both ends dial at once and one of them then fails, UCX 1.13 can abort the other. */
    bool its_turn = remote->ledger->rank < rank || peer->said_hello;
    if (remote->ucx && peer->address && !peer->connect_error && its_turn)
        connect_to(remote, rank);
}

void mu_handshake_ack_close(mu_remote *remote, int rank) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (!peer->owed_close_ack || peer->moving > 0)
        return;
    peer->owed_close_ack = false;
    say(remote, rank, CLOSE_ACK, "", 0);
}

static void warn_of_slow_path(const char *cause, size_t length) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
        mu_log(MUSTER_LOG_WARN, "host data crosses machines by plain TCP, which is slower: %.*s",
               (int)MU_MIN(length, MU_CAUSE_CAPACITY), cause);
}

/* Rank 0 speaks for all, or a large job would say it thousands of times. */
void mu_handshake_report_slow_path(mu_remote *remote, int rank) {
    static atomic_flag reported = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&reported))
        return;
    const char *cause =
        remote->start_error[0] ? remote->start_error : remote->peers[rank].connect_error;
    if (remote->ledger->rank == 0 || mu_health_is_gone(remote->health, 0))
        warn_of_slow_path(cause, strlen(cause));
    else
        say(remote, 0, SLOW_PATH, cause, strlen(cause));
}

static void read_note(mu_remote *remote, int rank, const char *note, size_t length) {
    mu_remote_peer *peer = &remote->peers[rank];
    if (note[0] == SLOW_PATH) {
        warn_of_slow_path(note + 1, length - 1);
        return;
    }
    if (note[0] == CLOSE_ACK) {
        peer->needs_no_more = true;
        return;
    }
    char **kept = note[0] == ADDRESS ? &peer->address : &peer->connect_error;
    if (!peer->connected && !*kept) {
        *kept = keep(remote, note + 1, length - 1);
        mu_handshake_start(remote, rank);
    }
}

void mu_handshake_receive(void *arg, int peer, const void *data, size_t length) {
    mu_remote *remote = arg;
    mu_ledger_lock(remote->ledger);
    if (!remote->halted && length > 0)
        read_note(remote, peer, data, length);
    mu_remote_poll_and_unlock(remote);
}
