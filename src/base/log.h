/* Lines for stderr, or for the program's callback. */
#ifndef MU_BASE_LOG_H
#define MU_BASE_LOG_H

#include "base/compiler.h"
#include "muster.h"

void mu_log_set_level(muster_log_level level);
/* Never waits for stderr, and may be called with any lock. */
void mu_log(muster_log_level level, const char *format, ...) MU_PRINTF(2, 3);
/* On a thread of the program's, which may be about to exit: waits briefly until stderr has the
 * lines so far. A stderr that has stalled is waited for only once. */
void mu_log_flush(void);

#endif
