/* The calling thread's last error. */
#ifndef MU_BASE_ERROR_H
#define MU_BASE_ERROR_H

#include "base/compiler.h"
#include "muster.h"

#include <stdbool.h>

#define MU_ERROR_CAPACITY 2048

/* The arguments may include muster_last_error(), to add context to it. */
MU_COLD void mu_error_set(const char *format, ...) MU_PRINTF(1, 2);
/* The same, followed by ": " and the text of errno, which it preserves. */
MU_COLD void mu_error_set_errno(const char *format, ...) MU_PRINTF(1, 2);

/* These give `status` back. They are macros so that static analysis sees which. */
#define mu_error(status, ...) (mu_error_set(__VA_ARGS__), (status))
#define mu_error_errno(status, ...) (mu_error_set_errno(__VA_ARGS__), (status))
#define mu_out_of_memory() mu_error(MUSTER_ERR_SYSTEM, "out of memory")

/* MUSTER_ERR_INVALID: ORIGIN must be WANTED, not "VALUE". */
muster_status mu_refuse_text(const char *origin, const char *wanted, const char *value);

/* Whether the errno means that this process or machine has run out of descriptors or memory. */
bool mu_is_shortage(int cause);

/* For functions with nothing to clean up. */
#define MU_TRY(call)                         \
    do {                                     \
        muster_status tried = (call);        \
        if (MU_UNLIKELY(tried != MUSTER_OK)) \
            return tried;                    \
    } while (0)

#endif
