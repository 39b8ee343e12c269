/* Lines for stderr, or for the program's callback. */
#ifndef MU_BASE_LOG_H
#define MU_BASE_LOG_H

#include "base/compiler.h"
#include "muster.h"

void mu_log_set_level(muster_log_level level);
void mu_log(muster_log_level level, const char *format, ...) MU_PRINTF(2, 3);

#endif
