/* The open groups of this process. */
#ifndef MU_GROUP_PROCESS_H
#define MU_GROUP_PROCESS_H

#include "group/group.h"

void mu_process_add(muster_group *group);
/* Does nothing to a group that was never added. */
void mu_process_remove(muster_group *group);
/* Visits them oldest first, with no lock held, for as long as `visit` returns true. */
void mu_process_each(bool (*visit)(muster_group *group, void *arg), void *arg);

#endif
