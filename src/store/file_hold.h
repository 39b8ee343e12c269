/* Being a user of a file store. Users are counted in the file, as PyTorch counts its own, and each
 * keeps a shared flock on PATH.live. Counted users with no lock are dead, which shows a killed
 * job's file for what it is. The lock needs a file of its own because NFS turns every kind of lock
 * on the store into the same kind. */
#ifndef MU_STORE_FILE_HOLD_H
#define MU_STORE_FILE_HOLD_H

#include "store/endpoint.h"
#include "store/wait_limit.h"

/* Empties a killed job's file first, or refuses it if PyTorch may still be using it. */
muster_status mu_file_hold(const mu_endpoint *endpoint, mu_wait_limit limit, int *hold);
/* The last user removes the file, unless it has keys that are not muster's. A negative hold is
 * left alone; any other is set to -1. */
void mu_file_let_go(const mu_endpoint *endpoint, int *hold);

#endif
