/* Which ranks have told their programs that the group has failed.
 *
 * An aborted kernel can feed its peers garbage, so no rank may abort one before all who can be
 * reached are informed. Each rank has a level, which only rises; group/failure.c says what the
 * levels mean. A rank floods the levels of all ranks whenever it learns of a rise. */
#ifndef MU_HEALTH_INFORMED_H
#define MU_HEALTH_INFORMED_H

#include "health/health.h"
#include "health/notes.h"

bool mu_informed_receive(mu_health *health, const mu_note *note);
void mu_informed_step(mu_health *health);

#endif
