/* How a failed rendezvous reaches every rank. The first to fail writes the generation's verdict and
 * overwrites all its entries with poison, which wakes those who wait and stops those who come. */
#ifndef MU_STORE_VERDICT_H
#define MU_STORE_VERDICT_H

#include "store/meeting.h"

/* Each of these returns the generation's verdict, with its text as the last error. */

/* Makes `status` and the last error the verdict, unless there is one. If the store cannot be told,
 * they stand all the same. */
muster_status mu_verdict_give(mu_rendezvous *rendezvous, int64_t generation, muster_status status);
/* MUSTER_OK if there is none. `age` may be NULL. */
muster_status mu_verdict_read(mu_rendezvous *rendezvous, int64_t generation, int64_t *age);

/* MUSTER_ERR_TIMEOUT with the ranks that have no entry, or MUSTER_OK if there are none or the store
 * cannot say. */
muster_status mu_verdict_on_missing(mu_rendezvous *rendezvous);

#endif
