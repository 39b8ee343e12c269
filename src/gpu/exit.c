#include "gpu/exit.h"

#include "base/clock.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define LONGEST_WAIT_NS (10 * MU_SECOND)

static _Atomic pid_t watched;
static _Atomic int deferrals;
static _Atomic bool begun;

static void await_deferrals(void) {
    int64_t deadline = mu_now() + LONGEST_WAIT_NS;
    begun = true;
    /* A forked child has the count without the threads. */
    while (deferrals > 0 && getpid() == watched && mu_now() < deadline)
        mu_sleep_until(mu_now() + MU_MS);
}

void mu_exit_watch(void) {
    if (atomic_exchange(&watched, getpid()) == 0 && atexit(await_deferrals) != 0)
        watched = 0;
}

bool mu_exit_defer(void) {
    deferrals++;
    if (!begun)
        return true;
    deferrals--;
    return false;
}

void mu_exit_allow(void) {
    deferrals--;
}

bool mu_exit_has_begun(void) {
    return begun;
}
