/* A copy of the thread's last error, to carry it past calls that may replace it. */
#ifndef MU_STORE_SAVED_ERROR_H
#define MU_STORE_SAVED_ERROR_H

#include "base/error.h"

#include <stdio.h>

typedef struct mu_saved_error {
    char text[MU_ERROR_CAPACITY];
} mu_saved_error;

static inline mu_saved_error mu_error_save(void) {
    mu_saved_error saved;
    snprintf(saved.text, sizeof saved.text, "%s", muster_last_error());
    return saved;
}

#endif
