/* Runs a collective over the control links, for the files of this layer. */
#ifndef MU_HEALTH_COLLECTIVES_H
#define MU_HEALTH_COLLECTIVES_H

#include "health/health.h"

/* Blocks. Its deadline is on the system's clock, and passing it leaves the group as it is. */
muster_status mu_health_run(mu_health *health, mu_collective collective);

#endif
