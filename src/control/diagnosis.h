/* Turns the ranks' positions into a sentence that names the culprit. Only answers given `since`
 * count; a rank that gave none is silent. */
#ifndef MU_CONTROL_DIAGNOSIS_H
#define MU_CONTROL_DIAGNOSIS_H

#include "control/inquiry.h"

/* Why this rank's call does not finish. */
void mu_diagnose_wait(mu_text *text, const mu_control *control, const mu_call *call, int64_t since);
/* The ranks that `rank` waits for in `call`, as "ranks 1-3". */
void mu_diagnose_awaited(mu_text *text, const mu_control *control, int rank, const mu_call *call,
                         int64_t since);
/* Whether all who are present have told what they passed to that collective. */
bool mu_diagnose_has_all_signatures(const mu_control *control, uint64_t sequence, int64_t since);
/* Who passed what, the minority first. False, with nothing written, if all who told agree. */
bool mu_diagnose_mismatch(mu_text *text, const mu_control *control, uint64_t sequence,
                          int64_t since);

#endif
