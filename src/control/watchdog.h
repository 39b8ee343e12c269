/* Looks over the pending operations for one that cannot finish: it is past its deadline, needs a
 * rank that has left, or differs between the ranks. */
#ifndef MU_CONTROL_WATCHDOG_H
#define MU_CONTROL_WATCHDOG_H

#include "control/inquiry.h"

typedef enum mu_concern { MU_NO_CONCERN, MU_SLOW, MU_LATE, MU_DIFFERENT } mu_concern;

/* An operation that the ranks are to be asked about. */
typedef struct mu_case {
    mu_concern concern;
    uint64_t record;
    mu_call call;
    int64_t posted_ns;
    int64_t opens_ns; /* when to ask */
    int64_t due_ns;   /* when to conclude */
} mu_case;

typedef struct mu_watchdog {
    mu_case reported; /* a mismatch */
    mu_concern concern;
    uint64_t record;
    int64_t opened_ns;
    int64_t slowest_answer_ns;
    uint64_t warned_record;
    int64_t review_ns;
} mu_watchdog;

typedef enum mu_finding {
    MU_FOUND_NOTHING,
    MU_FOUND_SLOW,   /* the verdict's text is a warning for the log */
    MU_FOUND_FAILURE /* the driver is to fail the group with the verdict */
} mu_finding;

/* Due on MU_NEWS_REVIEW_DUE, and soon after an operation is posted. It also answers questions. A
 * failure is found again until the driver acts on it, so it may first finish what it can. */
mu_finding mu_watchdog_review(mu_control *control, const mu_calls *calls, mu_verdict *verdict);
/* A peer's signature differs from this collective's. */
void mu_watchdog_report_mismatch(mu_control *control, const mu_pending *collective);

/* A rank has answered, whose last answer came at that time. */
void mu_watchdog_note_answer(mu_control *control, int64_t previous_ns);
int64_t mu_watchdog_step(mu_control *control);

#endif
