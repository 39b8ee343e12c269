/* The inside of a rendezvous, and the keys that it uses (docs/store.md lists them). */
#ifndef MU_STORE_MEETING_H
#define MU_STORE_MEETING_H

#include "store/rendezvous.h"
#include "store/series.h"
#include "store/site.h"

enum { MU_LONGEST_NAME = 127, MU_KEY_CAPACITY = 256 };

struct mu_rendezvous {
    _Atomic int references;
    unsigned fork_generation;
    mu_site site;
    mu_place place;
    char prefix[MU_KEY_CAPACITY]; /* of every key */
    bool is_hosted_by_a_rank;     /* rank 0 hosts the store unless somebody else has the port */
    bool is_on_one_machine;
    bool has_derived_address;
    bool lacks_sign_of_machines; /* nothing shows whether the job has one or several */
    bool needs_roll_call;
    bool is_joiner;
    mu_turn turn;

    mu_client *client;
    int64_t session;
    int64_t generation; /* 0 until a ticket is drawn */
    bool has_seen_rank_0;
    bool rank_0_hosts;
    enum { MU_MEETING, MU_MET, MU_NOT_MET, MU_LEFT } stage;
};

/* The first byte of a rank's entry. Except for poison, its world size and its info follow. */
enum { MU_ENTRY_GUEST = 'G', MU_ENTRY_HOST = 'H', MU_ENTRY_POISON = 'X' };

typedef struct mu_key {
    char text[MU_KEY_CAPACITY];
} mu_key;

/* A key under the group's name. */
mu_key mu_key_of(const mu_rendezvous *rendezvous, const char *format, ...) MU_PRINTF(2, 3);
/* One under a generation of this session. */
mu_key mu_generation_key(const mu_rendezvous *rendezvous, int64_t generation, const char *leaf);
mu_key mu_entry_key(const mu_rendezvous *rendezvous, int64_t generation, int rank);

/* Room for `count` keys, to be released with mu_keys_free. */
muster_status mu_keys_create(size_t count, mu_keys *keys);
void mu_keys_put(mu_keys *keys, mu_key key);
void mu_keys_free(mu_keys *keys);
/* The entries of `count` ranks: those listed or, with NULL, the first. */
muster_status mu_entry_keys(const mu_rendezvous *rendezvous, int64_t generation, const int *ranks,
                            int count, mu_keys *keys);

/* Connects unless it is connected, and gives the client this limit. */
muster_status mu_meeting_connect(mu_rendezvous *rendezvous, mu_wait_limit limit);
/* Adds to the error about missing ranks that they may have been shut out. */
void mu_meeting_blame_loopback(const mu_rendezvous *rendezvous);
/* Adds to the error of a failed connect what rank 0 has to do with it. */
muster_status mu_meeting_blame_host(const mu_rendezvous *rendezvous, muster_status status);

/* Requests for one key, on a connected rendezvous. Values replace what the buffer held. */
muster_status mu_meeting_add(mu_rendezvous *rendezvous, mu_key key, int64_t amount, int64_t *total);
muster_status mu_meeting_set(mu_rendezvous *rendezvous, mu_key key, mu_bytes value);
muster_status mu_meeting_swap(mu_rendezvous *rendezvous, mu_key key, mu_bytes expected,
                              mu_bytes desired, mu_buffer *value);
/* MUSTER_PENDING at `until`, which may have passed. */
muster_status mu_meeting_fetch(mu_rendezvous *rendezvous, mu_key key, int64_t until,
                               mu_buffer *value);
muster_status mu_meeting_remove(mu_rendezvous *rendezvous, mu_key key);

#endif
