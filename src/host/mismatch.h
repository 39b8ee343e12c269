/* Failures of the host backend. Each is called with the ledger's lock. */
#ifndef MU_HOST_MISMATCH_H
#define MU_HOST_MISMATCH_H

#include "op/ledger.h"

/* `sender` sent what `sent` says, and `op` expected what `expected` says. Fails the group. */
MU_COLD void mu_fail_pair_mismatch(const mu_op *op, int sender, const mu_signature *sent,
                                   const mu_signature *expected);
/* Fails the group with "rank N: " and the cause. */
MU_COLD void mu_fail_host(mu_ledger *ledger, muster_status status, const char *cause);

#endif
