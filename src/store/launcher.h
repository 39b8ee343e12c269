/* What a launcher's environment variables say: torchrun's (which `muster run` sets too), Open
 * MPI's, MPICH's or Slurm's. */
#ifndef MU_STORE_LAUNCHER_H
#define MU_STORE_LAUNCHER_H

#include "store/endpoint.h"
#include "store/rendezvous.h"

enum { MU_LARGEST_WORLD = 1 << 20 };

typedef struct mu_launcher {
    const struct mu_launcher_kind *kind; /* NULL: there is none, and the place is rank 0 of 1 */
    mu_place place;
    bool is_on_one_machine; /* both are false if it is not known */
    bool is_on_several_machines;
} mu_launcher;

typedef struct mu_launcher_store {
    mu_endpoint endpoint;
    uint64_t job; /* tells jobs apart where the address was derived; else 0 */
    bool is_hosted_by_launcher;
    bool outlives_restarts; /* it may hold the keys of an earlier attempt of this job */
} mu_launcher_store;

muster_status mu_launcher_read(mu_launcher *launcher);
/* MUSTER_ERR_INVALID says what to set if the launcher gives no way to find a store. */
muster_status mu_launcher_find_store(const mu_launcher *launcher, mu_launcher_store *store);
/* Whether `muster run` started this process as a spare, whose rank may lie beyond the last. */
bool mu_launcher_is_spare(void);
/* How many processes `muster run` started as this rank before this one. */
int mu_launcher_restart_count(void);

#endif
