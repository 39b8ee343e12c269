/* UCX can abort the process, or hang, when it runs out of descriptors, address space or threads
 * while it starts. So muster checks for room first, and gives MUSTER_ERR_SYSTEM if there is none.
 */
#ifndef MU_HOST_UCX_LIMITS_H
#define MU_HOST_UCX_LIMITS_H

#include "muster.h"

muster_status mu_ucx_check_room_for_context(void);
muster_status mu_ucx_check_room_for_worker(void);
/* For connections that have been agreed on, and may be made at any moment. Does not block. */
muster_status mu_ucx_check_room_for_connections(int count);

#endif
