/* One conversation with a store, over a socket or through a file, for one thread at a time. Keys
 * are as they travel, with PyTorch's leading slash. */
#ifndef MU_STORE_CLIENT_H
#define MU_STORE_CLIENT_H

#include "store/endpoint.h"
#include "store/protocol.h"
#include "store/wait_limit.h"

typedef struct mu_client mu_client;

typedef struct mu_keys {
    const char *const *names;
    size_t count;
} mu_keys;

#define MU_ONE_KEY(key) ((mu_keys){(const char *const[]){key}, 1})

typedef struct mu_client_calls {
    /* Gives every key the same value. */
    muster_status (*set)(mu_client *client, mu_keys keys, mu_bytes value);
    muster_status (*add)(mu_client *client, const char *key, int64_t amount, int64_t *total);
    /* Appends what the key then holds to `value`; like PyTorch, `expected` if it stays absent. */
    muster_status (*compare_set)(mu_client *client, const char *key, mu_bytes expected,
                                 mu_bytes desired, mu_buffer *value);
    muster_status (*remove)(mu_client *client, const char *key);
    muster_status (*check)(mu_client *client, mu_keys keys, bool *present);
    /* MUSTER_PENDING at `until`. The conversation survives that, and a cancellation. */
    muster_status (*wait)(mu_client *client, mu_keys keys, int64_t until);
    /* Appends a string of the protocol for each key, an empty one if it is absent. */
    muster_status (*get)(mu_client *client, mu_keys keys, mu_buffer *values);
    void (*close)(mu_client *client);
} mu_client_calls;

struct mu_client {
    const mu_client_calls *calls;
    mu_wait_limit limit; /* of each call; the owner may change it between them */
    const char *label;   /* the endpoint's, which outlives the client */
    int fd;
    bool is_broken; /* it can only be closed */
    bool is_lost;   /* broken, because the other end hung up */
    /* PyTorch's store without libuv wakes nobody who waits for a key that compare_set makes. With
     * this, an empty append follows, which does. It has no reply, so it could bring back a key that
     * its owner removes by another client. */
    bool wakes_waiters;
    mu_client *next_idle;
};

/* Greets the store on a connected socket, which it takes over. MUSTER_PENDING, with the reason as
 * the last error, means that the other end hung up or kept silent. */
muster_status mu_socket_client_open(int fd, const mu_endpoint *endpoint, const char *token,
                                    mu_wait_limit limit, mu_client **opened);
/* For a file that this process holds (file_hold.h). */
muster_status mu_file_client_open(const mu_endpoint *endpoint, mu_wait_limit limit,
                                  mu_client **opened);

/* Waits for the keys, then gets them. */
static inline muster_status mu_client_fetch(mu_client *client, mu_keys keys, int64_t until,
                                            mu_buffer *values) {
    muster_status status = client->calls->wait(client, keys, until);
    return status == MUSTER_OK ? client->calls->get(client, keys, values) : status;
}

static inline void mu_client_close(mu_client **client) {
    if (*client)
        (*client)->calls->close(*client);
    *client = NULL;
}

#endif
