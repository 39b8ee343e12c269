/* Writes a rank's flight recorder to files. */
#ifndef MU_HEALTH_DUMP_H
#define MU_HEALTH_DUMP_H

#include "op/ledger.h"

/* Called without the ledger's lock, from any thread. Creates `directory` if need be, and replaces
 * this rank's earlier dump of the group:
 *
 *     DIRECTORY/NAME-ID/rank_N.json     for Perfetto and `muster trace`
 *     DIRECTORY/NAME-ID/torch/rank_N    for torchfrtrace */
muster_status mu_dump_write(mu_ledger *ledger, const char *host, const char *directory);

#endif
