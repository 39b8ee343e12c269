/* Times and deadlines are nanoseconds on the monotonic clock, less the time for which the process
 * was stopped. So a job that is suspended and resumed misses no deadline.
 *
 * A pause shows as a reading that comes much later than the one before. That needs a thread which
 * reads the clock regularly and says so, as the control thread does while any group is open. */
#ifndef MU_BASE_CLOCK_H
#define MU_BASE_CLOCK_H

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MU_US INT64_C(1000)
#define MU_MS INT64_C(1000000)
#define MU_SECOND INT64_C(1000000000)
/* Far enough from overflow that a grace period can be added to it. */
#define MU_NEVER (INT64_MAX / 2)

static inline int64_t mu_read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * MU_SECOND + now.tv_nsec;
}

extern _Atomic int64_t mu_clock_skipped_ns;
extern _Atomic int64_t mu_clock_horizon; /* a later reading means a pause */

/* The length of all the pauses so far: what lies between mu_now and the system's clock. */
static inline int64_t mu_clock_skipped(void) {
    return mu_clock_skipped_ns;
}

int64_t mu_clock_skip_pause(void);

static inline int64_t mu_now(void) {
    int64_t skipped = mu_clock_skipped();
    int64_t now = mu_read_clock(CLOCK_MONOTONIC) - skipped;
    return now <= mu_clock_horizon ? now : mu_clock_skip_pause();
}

/* The caller will read the clock again by then; MU_NEVER withdraws that. One thread at a time. */
void mu_clock_expect_reading(int64_t due);

/* The clock for a hot path. Reading the real one takes a fifth of a small transfer's time, so the
 * last reading stands for a microsecond or two, which the cycle counter tells at far less cost.
 * Zero is a valid start. */
typedef struct mu_rough_clock {
    uint64_t cycles;
    int64_t ns;
    int64_t system_ns; /* the same moment with the pauses left in, for the flight recorder */
} mu_rough_clock;

int64_t mu_rough_clock_read(mu_rough_clock *clock);

static inline int64_t mu_rough_now(mu_rough_clock *clock) {
#if defined(__x86_64__)
    uint64_t cycles = __builtin_ia32_rdtsc();
    if (cycles - clock->cycles < 4096)
        return clock->ns;
    clock->cycles = cycles;
#endif
    return mu_rough_clock_read(clock);
}

/* A negative or huge span means "never". */
static inline int64_t mu_ms_to_ns(int64_t ms) {
    return ms < 0 || ms >= MU_NEVER / MU_MS ? MU_NEVER : ms * MU_MS;
}

static inline int64_t mu_deadline_in(int64_t ms) {
    int64_t deadline = mu_now() + mu_ms_to_ns(ms);
    return deadline < MU_NEVER ? deadline : MU_NEVER;
}

static inline struct timespec mu_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = ns / MU_SECOND, .tv_nsec = ns % MU_SECOND};
}

/* For a system call that waits until a time on the monotonic clock. */
static inline struct timespec mu_system_deadline(int64_t deadline) {
    return mu_timespec(deadline + mu_clock_skipped());
}

/* A timeout for poll(2), rounded up. */
int mu_ms_until(int64_t deadline);
void mu_sleep_until(int64_t deadline);

#endif
