/* The time for which this process has been running. It stands still while the process is stopped,
 * so a job that is suspended and resumed misses no deadline, and takes nobody for silent.
 *
 * A pause shows as a reading that comes much later than it was planned. The library's own clock
 * (base/clock.h) has already skipped most of a long one. This one also stands still while only the
 * thread that steps the protocols is held up, and remembers when that was. */
#ifndef MU_CONTROL_RUN_CLOCK_H
#define MU_CONTROL_RUN_CLOCK_H

#include <stdint.h>

#define MU_PAUSES_KEPT 16

typedef struct mu_pause {
    int64_t ended_ns;   /* on the system's clock */
    int64_t total_ns;   /* of this pause and all before it */
    int64_t skipped_ns; /* likewise, what the readings left out */
} mu_pause;

typedef struct mu_run_clock {
    int64_t now;
    int64_t system_ns;  /* the last reading */
    int64_t planned_ns; /* the next is due by then; 0: there is no plan */
    int64_t paused_ns;
    int64_t skipped_ns; /* the driver's: how much its readings have left out so far */
    int pause_count;
    mu_pause pauses[MU_PAUSES_KEPT];
} mu_run_clock;

void mu_run_clock_advance(mu_run_clock *clock, int64_t system_ns);
/* What the clock showed at an earlier time of the system's. */
int64_t mu_run_clock_at(const mu_run_clock *clock, int64_t system_ns);
/* The length of the pauses since it showed `since`. */
int64_t mu_run_clock_paused_since(const mu_run_clock *clock, int64_t since);

#endif
