#include "op/verdict.h"

#include "base/clock.h"
#include "base/error.h"
#include "op/ledger.h"

#include <stdarg.h>
#include <stdio.h>

static MU_PRINTF(3, 0) void write_verdict(mu_verdict *verdict, muster_status status,
                                          const char *format, va_list arguments) {
    *verdict = (mu_verdict){.status = status};
    vsnprintf(verdict->text, sizeof verdict->text, format, arguments);
}

muster_status mu_ledger_fail(mu_ledger *ledger, muster_status status, const char *format, ...) {
    mu_verdict verdict;
    va_list arguments;
    va_start(arguments, format);
    write_verdict(&verdict, status, format, arguments);
    va_end(arguments);
    mu_ledger_lock(ledger);
    mu_ledger_fail_locked(ledger, &verdict);
    mu_ledger_unlock(ledger);
    return mu_ledger_report(ledger, NULL);
}

muster_status mu_ledger_fail_here(mu_ledger *ledger, muster_status status) {
    /* The two statuses that promise an intact group cannot be why it broke. */
    if (status < MUSTER_ERR_MISMATCH)
        status = ledger->device.self ? MUSTER_ERR_DEVICE : MUSTER_ERR_SYSTEM;
    return mu_ledger_fail(ledger, status, "rank %d: %s", mu_ledger_own_job_rank(ledger),
                          muster_last_error());
}

void mu_ledger_suspect(mu_ledger *ledger, muster_status status, const char *format, ...) {
    mu_ledger_lock(ledger);
    if (!ledger->failure.suspected_ns) {
        va_list arguments;
        va_start(arguments, format);
        write_verdict(&ledger->failure.suspicion, status, format, arguments);
        va_end(arguments);
        ledger->failure.suspected_ns = mu_now();
        *ledger->failure.machine_flag = 1;
    }
    mu_ledger_unlock(ledger);
}

void mu_ledger_await_buffers(mu_ledger *ledger) {
    if (ledger->host.before_error)
        ledger->host.before_error(ledger->host.self);
}

muster_status mu_ledger_report(const mu_ledger *ledger, const mu_op *op) {
    muster_status status = mu_ledger_failure(ledger); /* first, as it publishes the verdict */
    const mu_verdict *verdict = &ledger->failure.verdict;
    char call[MU_SUBJECT_CAPACITY];
    mu_text text = MU_TEXT(call);
    if (op)
        mu_text_add_op(&text, op);
    bool names_another_call = verdict->subject[0] && strcmp(verdict->subject, call) != 0;
    return mu_error(status, "%s%sgroup %s: %s%s%s", call, op ? " on " : "", ledger->label,
                    names_another_call ? verdict->subject : "", names_another_call ? ": " : "",
                    verdict->text);
}

muster_status mu_ledger_report_unfinished(const mu_ledger *ledger) {
    muster_status status = mu_ledger_report(ledger, NULL);
    if (ledger->failure.unfinished[0])
        mu_error_set("%s (left unfinished here: %s)", muster_last_error(),
                     ledger->failure.unfinished);
    return status;
}
