#include "host/mismatch.h"

#include <inttypes.h>

static void add_data(mu_text *text, const mu_signature *signature, bool with_tag) {
    mu_text_add(text, "%" PRIu64 " x %s", signature->count, mu_dtypes[signature->dtype].name);
    if (with_tag)
        mu_text_add(text, " with tag %d", signature->tag);
}

/* A GPU transfer's digest counts the blocks of collectives that went before it on its connection.
 */
static void fail_order(mu_ledger *ledger, int sender) {
    mu_verdict verdict = {.status = MUSTER_ERR_MISMATCH};
    mu_text text = MU_TEXT(verdict.text);
    mu_text_add(&text,
                "rank %d's send and rank %d's recv are on different sides of a gather, scatter or "
                "all_to_all; with \"group\" lanes both ranks must call these in the same order",
                mu_ledger_job_rank(ledger, sender), mu_ledger_own_job_rank(ledger));
    mu_ledger_fail_locked(ledger, &verdict);
}

void mu_fail_pair_mismatch(const mu_op *op, int sender, const mu_signature *sent,
                           const mu_signature *expected) {
    mu_verdict verdict = {.status = MUSTER_ERR_MISMATCH};
    mu_text subject = MU_TEXT(verdict.subject);
    mu_text text = MU_TEXT(verdict.text);
    bool tags_differ = sent->tag != expected->tag;
    if (mu_kind_is_transfer(op->signature.kind) && sent->digest != expected->digest) {
        fail_order(op->ledger, sender);
        return;
    }
    if (mu_kinds[op->signature.kind].collective)
        mu_text_add_op(&subject, op);
    mu_text_add_culprit(&text, op->ledger, sender);
    mu_text_add(&text, " sent ");
    add_data(&text, sent, tags_differ);
    mu_text_add(&text, ", but ");
    mu_text_add_culprit(&text, op->ledger, op->ledger->rank);
    mu_text_add(&text, " expected ");
    add_data(&text, expected, tags_differ);
    if (tags_differ)
        mu_text_add(&text, "; GPU transfers between two ranks pair up in the order of posting");
    mu_ledger_fail_locked(op->ledger, &verdict);
}

void mu_fail_host(mu_ledger *ledger, muster_status status, const char *cause) {
    mu_verdict verdict = {.status = status};
    mu_text text = MU_TEXT(verdict.text);
    mu_text_add(&text, "rank %d: %s", mu_ledger_own_job_rank(ledger), cause);
    mu_ledger_fail_locked(ledger, &verdict);
}
