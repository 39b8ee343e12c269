/* Starting UCX with the settings that muster needs. The user's UCX_* variables win over them. */
#ifndef MU_HOST_UCX_CONTEXT_H
#define MU_HOST_UCX_CONTEXT_H

#include "base/settings.h"
#include "base/socket.h"

/* TCP keeps to the interface that has `address`. */
muster_status mu_ucx_context_open(const mu_settings *settings, const mu_address *address,
                                  void **context);
void mu_ucx_context_close(void *context);
/* For muster_probe. */
muster_status mu_ucx_probe(const mu_settings *settings, mu_text *found);

#endif
