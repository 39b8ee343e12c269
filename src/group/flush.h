/* Waiting for all that was posted, to one group or to all. */
#ifndef MU_GROUP_FLUSH_H
#define MU_GROUP_FLUSH_H

#include "group/group.h"

/* MUSTER_PENDING at the deadline. */
muster_status mu_group_flush(muster_group *group, int64_t deadline);

#endif
