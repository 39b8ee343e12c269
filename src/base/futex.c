#include "base/futex.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void mu_futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t deadline) {
    struct timespec until = mu_system_deadline(deadline);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected, deadline >= MU_NEVER ? NULL : &until,
            NULL, FUTEX_BITSET_MATCH_ANY);
}

void mu_futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
