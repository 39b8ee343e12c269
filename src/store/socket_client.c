#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"
#include "store/client.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

/* How long a reply under way is awaited after a deadline or a cancellation, so that the connection
 * can still carry the bad news. */
#define GRACE (250 * MU_MS)
#define PING_WORD UINT32_C(0x6d757374)
/* Long lists go in pieces, which stay within the server's limits and the sockets' buffers. */
enum { KEYS_AT_ONCE = 4096, READ_AHEAD = 4096 };

typedef struct socket_client {
    mu_client base;
    mu_buffer request;
    size_t taken;
    size_t filled;
    char ahead[READ_AHEAD];
} socket_client;

static socket_client *self(mu_client *client) {
    return MU_CONTAINER(client, socket_client, base);
}

static muster_status break_with(mu_client *client, muster_status status) {
    client->is_broken = true;
    return status;
}

static muster_status break_by_errno(mu_client *client) {
    if (errno == ECANCELED)
        return break_with(client, mu_cancelled());
    if (errno == ETIMEDOUT)
        return break_with(
            client, mu_error(MUSTER_ERR_TIMEOUT, "the store at %s does not answer", client->label));
    client->is_lost = true;
    return break_with(client,
                      mu_error_errno(MUSTER_ERR_RENDEZVOUS, "lost the store at %s", client->label));
}

static muster_status break_by_junk(mu_client *client) {
    return break_with(client, mu_error(MUSTER_ERR_RENDEZVOUS,
                                       "what listens at %s is no store: it answers in another "
                                       "protocol",
                                       client->label));
}

static muster_status send_request(mu_client *client) {
    mu_buffer *request = &self(client)->request;
    mu_wait_limit limit = client->limit;
    muster_status status = request->failed ? mu_out_of_memory() : MUSTER_OK;
    if (status == MUSTER_OK && !mu_socket_send(client->fd, request->data, request->length,
                                               limit.deadline, limit.cancel_fd))
        status = break_by_errno(client);
    mu_buffer_free(request);
    return status;
}

static bool await_reply(mu_client *client) {
    if (mu_socket_wait(client->fd, POLLIN, client->limit.deadline, client->limit.cancel_fd))
        return true;
    int cause = errno;
    bool came = mu_socket_wait(client->fd, POLLIN, mu_now() + GRACE, -1);
    errno = cause;
    return came;
}

static muster_status read_ahead(mu_client *client) {
    socket_client *socket = self(client);
    for (;;) {
        ssize_t got = recv(client->fd, socket->ahead, sizeof socket->ahead, 0);
        if (got > 0) {
            socket->taken = 0;
            socket->filled = (size_t)got;
            return MUSTER_OK;
        }
        if (got == 0)
            errno = ECONNRESET;
        if ((errno != EAGAIN && errno != EINTR) || !await_reply(client))
            return break_by_errno(client);
    }
}

static muster_status receive(mu_client *client, void *data, size_t length) {
    socket_client *socket = self(client);
    for (size_t done = 0; done < length;) {
        if (socket->taken == socket->filled)
            MU_TRY(read_ahead(client));
        size_t piece = MU_MIN(length - done, socket->filled - socket->taken);
        memcpy((char *)data + done, socket->ahead + socket->taken, piece);
        socket->taken += piece;
        done += piece;
    }
    return MUSTER_OK;
}

static muster_status receive_string(mu_client *client, bool keep_length, mu_buffer *to) {
    uint64_t length = 0;
    MU_TRY(receive(client, &length, sizeof length));
    if (length > MU_STORE_LONGEST_VALUE)
        return break_with(client, mu_error(MUSTER_ERR_RENDEZVOUS,
                                           "the store at %s sent a value of more than %zu bytes",
                                           client->label, MU_STORE_LONGEST_VALUE));
    if (keep_length)
        mu_put_u64(to, length);
    if (!mu_buffer_reserve(to, length + 1))
        return break_with(client, mu_out_of_memory());
    MU_TRY(receive(client, to->data + to->length, length));
    to->length += length;
    return MUSTER_OK;
}

/* Byte by byte, so that even a short piece of junk is recognised. */
static muster_status expect(mu_client *client, const void *data, size_t length) {
    for (size_t i = 0; i < length; i++) {
        uint8_t byte = 0;
        MU_TRY(receive(client, &byte, 1));
        if (byte != ((const uint8_t *)data)[i])
            return break_by_junk(client);
    }
    return MUSTER_OK;
}

static mu_buffer *put_keyed(mu_client *client, mu_opcode opcode, const char *key) {
    mu_buffer *request = &self(client)->request;
    mu_put_byte(request, opcode);
    mu_put_string(request, mu_bytes_of(key));
    return request;
}

/* `value` may be NULL. */
static void put_list(mu_client *client, mu_opcode opcode, mu_keys keys, const mu_bytes *value) {
    mu_buffer *request = &self(client)->request;
    mu_put_byte(request, opcode);
    mu_put_u64(request, keys.count);
    for (size_t i = 0; i < keys.count; i++) {
        mu_put_string(request, mu_bytes_of(keys.names[i]));
        if (value)
            mu_put_string(request, *value);
    }
}

static void put_ping(mu_client *client) {
    mu_put_byte(&self(client)->request, MU_STORE_PING);
    mu_put_u32(&self(client)->request, PING_WORD);
}

static muster_status send_and_expect_ping(mu_client *client) {
    MU_TRY(send_request(client));
    return expect(client, &(uint32_t){PING_WORD}, sizeof(uint32_t));
}

static mu_keys piece_at(mu_keys keys, size_t first) {
    return (mu_keys){keys.names + first, MU_MIN(keys.count - first, KEYS_AT_ONCE)};
}

/* A write has no reply of its own. The ping shows that it was done. */
static muster_status set(mu_client *client, mu_keys keys, mu_bytes value) {
    for (size_t first = 0; first < keys.count; first += KEYS_AT_ONCE)
        put_list(client, MU_STORE_MULTI_SET, piece_at(keys, first), &value);
    put_ping(client);
    return send_and_expect_ping(client);
}

static muster_status add(mu_client *client, const char *key, int64_t amount, int64_t *total) {
    mu_put_u64(put_keyed(client, MU_STORE_ADD, key), (uint64_t)amount);
    MU_TRY(send_request(client));
    return receive(client, total, sizeof *total);
}

static muster_status compare_set(mu_client *client, const char *key, mu_bytes expected,
                                 mu_bytes desired, mu_buffer *value) {
    mu_buffer *request = put_keyed(client, MU_STORE_COMPARE_SET, key);
    mu_put_string(request, expected);
    mu_put_string(request, desired);
    MU_TRY(send_request(client));
    MU_TRY(receive_string(client, false, value));
    bool has_made_key = expected.length == 0 && desired.length > 0 &&
                        value->length == desired.length &&
                        memcmp(value->data, desired.data, desired.length) == 0;
    if (!has_made_key || !client->wakes_waiters)
        return MUSTER_OK;
    mu_put_string(put_keyed(client, MU_STORE_APPEND, key), (mu_bytes){"", 0});
    return send_request(client);
}

static muster_status remove_key(mu_client *client, const char *key) {
    int64_t removed = 0;
    put_keyed(client, MU_STORE_DELETE, key);
    MU_TRY(send_request(client));
    return receive(client, &removed, sizeof removed);
}

static muster_status check(mu_client *client, mu_keys keys, bool *present) {
    for (size_t first = 0; first < keys.count; first += KEYS_AT_ONCE) {
        mu_keys piece = piece_at(keys, first);
        uint8_t replies[KEYS_AT_ONCE];
        for (size_t i = 0; i < piece.count; i++)
            put_list(client, MU_STORE_CHECK, MU_ONE_KEY(piece.names[i]), NULL);
        MU_TRY(send_request(client));
        MU_TRY(receive(client, replies, piece.count));
        for (size_t i = 0; i < piece.count; i++)
            present[first + i] = replies[i] == MU_STORE_READY;
    }
    return MUSTER_OK;
}

/* The wait may win the race, and then both replies come. */
static muster_status cancel_wait(mu_client *client) {
    uint8_t reply = 0;
    mu_put_byte(&self(client)->request, MU_STORE_CANCEL_WAIT);
    muster_status status = send_request(client);
    if (status != MUSTER_OK)
        return break_with(client, status);
    MU_TRY(receive(client, &reply, 1));
    if (reply == MU_STORE_READY)
        return expect(client, &(uint8_t){MU_STORE_CANCELLED}, 1);
    return mu_wait_limit_is_cancelled(client->limit) ? mu_cancelled() : MUSTER_PENDING;
}

static muster_status wait_for(mu_client *client, mu_keys keys, int64_t until) {
    for (size_t first = 0; first < keys.count; first += KEYS_AT_ONCE) {
        put_list(client, MU_STORE_WAIT, piece_at(keys, first), NULL);
        MU_TRY(send_request(client));
        if (mu_socket_wait(client->fd, POLLIN, until, client->limit.cancel_fd))
            MU_TRY(expect(client, &(uint8_t){MU_STORE_READY}, 1));
        else
            MU_TRY(cancel_wait(client));
    }
    return MUSTER_OK;
}

static muster_status get(mu_client *client, mu_keys keys, mu_buffer *values) {
    for (size_t i = 0; i < keys.count; i++) {
        if (i % KEYS_AT_ONCE == 0) {
            put_list(client, MU_STORE_MULTI_GET, piece_at(keys, i), NULL);
            MU_TRY(send_request(client));
        }
        MU_TRY(receive_string(client, true, values));
    }
    return MUSTER_OK;
}

static void close_client(mu_client *client) {
    mu_fd_close(&client->fd);
    free(self(client));
}

static muster_status greet(mu_client *client, const char *token) {
    char key[sizeof MU_STORE_TOKEN_KEY + MU_WORD_CAPACITY];
    uint8_t reply = 0;
    snprintf(key, sizeof key, MU_STORE_TOKEN_KEY "%s", token);
    mu_put_byte(&self(client)->request, MU_STORE_VALIDATE);
    mu_put_u32(&self(client)->request, MU_STORE_MAGIC);
    put_ping(client);
    put_list(client, MU_STORE_CHECK, MU_ONE_KEY(key), NULL);
    MU_TRY(send_and_expect_ping(client));
    MU_TRY(receive(client, &reply, 1));
    if (reply != MU_STORE_REFUSED)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_RENDEZVOUS, "the store at %s refused this process: %s",
                    client->label,
                    *token ? "its MUSTER_TOKEN differs" : "it needs MUSTER_TOKEN to be set");
}

muster_status mu_socket_client_open(int fd, const mu_endpoint *endpoint, const char *token,
                                    mu_wait_limit limit, mu_client **opened) {
    static const mu_client_calls calls = {set,   add,      compare_set, remove_key,
                                          check, wait_for, get,         close_client};
    socket_client *socket = calloc(1, sizeof *socket);
    if (!socket) {
        mu_fd_close(&fd);
        return mu_out_of_memory();
    }
    mu_client *client = &socket->base;
    *client = (mu_client){.calls = &calls, .limit = limit, .label = endpoint->label, .fd = fd};
    muster_status status = greet(client, token);
    if (status == MUSTER_ERR_TIMEOUT || client->is_lost)
        status = mu_error(MUSTER_PENDING, "what listens there %s, so it may be no store",
                          client->is_lost ? "hangs up" : "keeps silent");
    if (status == MUSTER_OK)
        *opened = client;
    else
        close_client(client);
    return status;
}
