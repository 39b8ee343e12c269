/* Which ranks have told their programs that the group has failed.
 *
 * An aborted kernel can feed its peers garbage, so no rank may abort one before all who can be
 * reached are informed. Each rank has a level, which only rises; group/failure.c says what the
 * levels mean. A rank floods the levels of all ranks whenever it learns of a rise. */
#ifndef MU_CONTROL_INFORMED_H
#define MU_CONTROL_INFORMED_H

#include "control/node.h"

#define MU_FULLY_INFORMED 8

typedef struct mu_informed {
    uint8_t *levels; /* NULL while all are 0 */
    bool has_news;
    int64_t flooded_ns;
} mu_informed;

void mu_informed_raise(mu_control *control, int level);
/* The lowest level among the ranks that this one can still reach, itself included. */
int mu_informed_least(const mu_control *control);

void mu_informed_tell_new_link(mu_control *control, int rank);
bool mu_informed_receive(mu_control *control, const mu_note *note);
int64_t mu_informed_step(mu_control *control);
void mu_informed_free(mu_informed *informed);

#endif
