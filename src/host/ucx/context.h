/* UCX's context, which all groups on one network interface share. It starts with the settings that
 * muster needs; the user's UCX_* variables win over them. All of these block. */
#ifndef MU_HOST_UCX_CONTEXT_H
#define MU_HOST_UCX_CONTEXT_H

#include "base/settings.h"
#include "base/socket.h"

typedef struct mu_ucx_context mu_ucx_context;

/* Loads the library, and starts nothing. */
muster_status mu_ucx_load(const mu_settings *settings);
/* Creates a UCX worker, and its context if it is the first. TCP keeps to the interface that has
 * `address`. */
muster_status mu_ucx_worker_create(const mu_settings *settings, const mu_address *address,
                                   mu_ucx_context **context, void **worker);
/* The context ends with its last worker. */
void mu_ucx_worker_destroy(mu_ucx_context *context, void *worker);
/* For muster_probe. */
muster_status mu_ucx_probe(const mu_settings *settings, mu_text *found);

#endif
