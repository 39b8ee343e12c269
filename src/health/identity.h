/* What tells this process's host and machine from others, and probes of other processes. */
#ifndef MU_HEALTH_IDENTITY_H
#define MU_HEALTH_IDENTITY_H

#include "base/settings.h"
#include "control/notes.h"

/* Fills in the host, the pid and the machine. */
muster_status mu_identify(mu_peer_info *info, const mu_settings *settings);
/* These two block. Whether the process still listens: */
bool mu_peer_is_listening(const mu_peer_info *info);
/* Whether it is another process, and still has the endpoint of that mu_peer_info open. */
bool mu_peer_is_open_elsewhere(const void *info);

#endif
