/* For calls after whose failure an example has nothing left to do. */
#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <muster.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(muster_status status) {
    if (status != MUSTER_OK) {
        fprintf(stderr, "%s: %s\n", muster_status_name(status), muster_last_error());
        exit(EXIT_FAILURE);
    }
}

#endif
