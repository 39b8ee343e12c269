/* Groups in wrap_test.c start as if they had been running for a long time. */
#ifndef TESTS_SOAK_LATE_H
#define TESTS_SOAK_LATE_H

#include <stdint.h>

/* What every counter of calls, rounds, frames and tickets starts at. */
extern uint64_t late_count;

#endif
