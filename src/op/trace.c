#include "op/trace.h"

#include "base/log.h"
#include "op/ledger.h"

#include <inttypes.h>

static void add_arguments(mu_text *text, const mu_op *op) {
    const mu_signature *signature = &op->signature;
    const mu_kind_info *kind = &mu_kinds[signature->kind];
    if (kind->in.shape == MU_NO_BLOCK && kind->out.shape == MU_NO_BLOCK)
        return;
    /* An all_to_all_v has no one count. */
    if (signature->count > 0 || !(signature->flags & MU_UNEVEN))
        mu_text_add(text, ", %" PRIu64 " x %s", signature->count, mu_dtypes[signature->dtype].name);
    else
        mu_text_add(text, ", %s", mu_dtypes[signature->dtype].name);
    if (kind->reduces)
        mu_text_add(text, ", %s", muster_op_name(signature->op));
    if (mu_kind_is_rooted(signature->kind))
        mu_text_add(text, ", root %d", signature->root);
    mu_text_add(text, ", %s buffers", mu_op_on_device(op) ? "device" : "host");
}

void mu_trace(const mu_op *op, mu_op_state state) {
    static const char *const states[] = {[MU_POSTED] = "posted",
                                         [MU_SUBMITTED] = "submitted",
                                         [MU_DONE] = "done",
                                         [MU_FAILED] = "failed"};
    const mu_ledger *ledger = op->ledger;
    char line[MU_SUBJECT_CAPACITY + MU_LABEL_CAPACITY + 128];
    mu_text text = MU_TEXT(line);
    mu_text_add_op(&text, op);
    mu_text_add(&text, " on group %s: %s", ledger->label, states[state]);
    if (state == MU_POSTED)
        add_arguments(&text, op);
    else
        mu_text_add(&text, " after %" PRId64 " us",
                    op->posted_ns ? (mu_now() - op->posted_ns) / MU_US : 0);
    mu_log(MUSTER_LOG_DEBUG, "rank %d: %s", mu_ledger_own_job_rank(ledger), line);
}
