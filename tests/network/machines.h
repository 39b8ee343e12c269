/* Pretended machines. */
#ifndef TESTS_NETWORK_MACHINES_H
#define TESTS_NETWORK_MACHINES_H

#include "support/job.h"

/* Skips the test if UCX is not installed. It leaves the library unloaded in this process. */
void machines_need_ucx(void);
/* job_run with a rank for each letter of `placement`, on the machine of that letter. */
void machines_run(const char *placement, void (*body)(int rank));
bool machines_ucx_is_loaded(void);
/* From now on this rank's warnings are kept, a line each, in the memory that the job shares. */
void machines_keep_warnings(void);
const char *machines_warnings(void);

#define MACHINES_NO_UCX "/nonexistent/libucp.so.0"

#define MACHINES_TEST(name, placement)        \
    static void name##_body(int rank);        \
    TEST(name) {                              \
        machines_need_ucx();                  \
        machines_run(placement, name##_body); \
    }                                         \
    static void name##_body(__attribute__((unused)) int rank)

#endif
