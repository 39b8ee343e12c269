#include "control/run_clock.h"

#include "base/clock.h"
#include "base/compiler.h"

#include <string.h>

#define SHORTEST_PAUSE (100 * MU_MS)

static int64_t total_before(const mu_run_clock *clock, int index) {
    return index > 0 ? clock->pauses[index - 1].total_ns : 0;
}

static int64_t stopped_before(const mu_run_clock *clock, int index) {
    return index > 0 ? clock->pauses[index - 1].total_ns + clock->pauses[index - 1].skipped_ns : 0;
}

static int64_t length_of(const mu_run_clock *clock, int index) {
    return stopped_before(clock, index + 1) - stopped_before(clock, index);
}

/* Its length then counts as part of the next one's. */
static void forget_shortest(mu_run_clock *clock) {
    int shortest = 0;
    for (int i = 1; i < clock->pause_count; i++)
        shortest = length_of(clock, i) < length_of(clock, shortest) ? i : shortest;
    memmove(&clock->pauses[shortest], &clock->pauses[shortest + 1],
            (--clock->pause_count - shortest) * sizeof *clock->pauses);
}

void mu_run_clock_advance(mu_run_clock *clock, int64_t system_ns) {
    int64_t delay = system_ns - MU_MAX(clock->planned_ns, clock->system_ns);
    if (clock->planned_ns && delay > SHORTEST_PAUSE) {
        if (clock->pause_count == MU_PAUSES_KEPT)
            forget_shortest(clock);
        clock->paused_ns += delay;
        clock->pauses[clock->pause_count++] =
            (mu_pause){system_ns, clock->paused_ns, clock->skipped_ns};
    }
    clock->system_ns = system_ns;
    clock->now = system_ns - clock->paused_ns;
}

int64_t mu_run_clock_at(const mu_run_clock *clock, int64_t system_ns) {
    int next = clock->pause_count;
    while (next > 0 && clock->pauses[next - 1].ended_ns > system_ns)
        next--;
    int64_t shown = system_ns - total_before(clock, next);
    if (next == clock->pause_count)
        return shown;
    return MU_MIN(shown, clock->pauses[next].ended_ns - clock->pauses[next].total_ns);
}

int64_t mu_run_clock_paused_since(const mu_run_clock *clock, int64_t since) {
    int first = clock->pause_count;
    while (first > 0 &&
           clock->pauses[first - 1].ended_ns - clock->pauses[first - 1].total_ns >= since)
        first--;
    return stopped_before(clock, clock->pause_count) - stopped_before(clock, first);
}
