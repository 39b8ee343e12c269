/* A store and this process's stake in it: where it is, how to get in, and the server or the hold on
 * the file that keeps it in being. */
#ifndef MU_STORE_SITE_H
#define MU_STORE_SITE_H

#include "store/client.h"
#include "store/hosting.h"

typedef struct mu_site {
    mu_endpoint endpoint;
    char token[MU_WORD_CAPACITY];
    char interface[MU_WORD_CAPACITY];
    mu_addresses addresses; /* none until the name is resolved */
    mu_hosted *hosted;
    int file_hold;
} mu_site;

void mu_site_init(mu_site *site, const mu_endpoint *endpoint, const mu_settings *settings);
/* For a store whose name is this machine's own (see mu_own_name), before it is reached: says
 * whether other machines, which call it something else, use it too. */
void mu_site_set_reach(mu_site *site, bool serves_other_machines);
/* The same store. A hosted one lasts as long as the copy. */
void mu_site_copy(mu_site *copy, const mu_site *site);
/* Lets go of a file; the site can be connected to again. Both keep the last error. */
void mu_site_leave(mu_site *site);
void mu_site_close(mu_site *site);

/* As mu_hosted_open. */
muster_status mu_site_host(mu_site *site, mu_wait_limit limit);
/* One attempt. MUSTER_PENDING, with the reason as the last error, means that another may do. After
 * its first success it only reads the site, so threads may share that. */
muster_status mu_site_dial(mu_site *site, mu_wait_limit limit, mu_client **client);
/* Waits for the store to appear or, with `may_host`, hosts it unless somebody does. */
muster_status mu_site_connect(mu_site *site, bool may_host, mu_wait_limit limit,
                              mu_client **client);

/* That of a public handle. */
const mu_site *mu_store_site(const muster_store *store);

#endif
