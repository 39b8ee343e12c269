/* The lines of MUSTER_LOG=debug: one for each change of an operation's state. */
#ifndef MU_OP_TRACE_H
#define MU_OP_TRACE_H

#include "op/op.h"

/* With the ledger's lock, before the state is published. */
MU_COLD void mu_trace(const mu_op *op, mu_op_state state);

#endif
