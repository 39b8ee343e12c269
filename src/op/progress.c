#include "op/progress.h"

#include "base/clock.h"
#include "base/error.h"
#include "op/ledger.h"

#include <sched.h>

enum { POLLS_PER_BURST = 32, SHARED_YIELDS_PER_SLEEP = 64 };
#define LONGEST_SPIN (20 * MU_US)
#define SPIN_WITHOUT_YIELD (5 * MU_US)
#define SLEEP_AFTER (500 * MU_US)
/* A yield that takes this long ran another thread... */
#define SHARED_CORE (3 * MU_US)
/* ...and this long, one that does not give the core back. */
#define HOGGED_CORE (500 * MU_US)
#define NO_YIELD_SPAN (20 * MU_MS)
#define LONGEST_DEVICE_NAP MU_MS
/* A kernel's end is noticed up to a nap late, so naps stay short beside the wait so far. */
enum { WAIT_OVER_NAP = 64 };
/* How long the background thread keeps out of the way of callers that come and go. */
#define NAP (200 * MU_US)

typedef struct goal {
    bool (*reached)(const void *arg);
    const void *arg;
} goal;

static int64_t spin_ns(const mu_ledger *ledger) {
    return atomic_load_explicit(&ledger->progress.spin_ns, memory_order_relaxed);
}

static bool poll_host(mu_ledger *ledger) {
    return ledger->host.poll && ledger->host.poll(ledger->host.self);
}

static bool poll_device(mu_ledger *ledger) {
    return ledger->progress.device_pending > 0 && ledger->device.poll &&
           ledger->device.poll(ledger->device.self);
}

/* Keeps the lock across polls, which saves two atomic instructions each, until somebody else asks
 * for it. */
static inline bool poll_burst(mu_ledger *ledger, goal wanted) {
    int polls = spin_ns(ledger) > 0 && ledger->progress.device_pending == 0 ? POLLS_PER_BURST : 1;
    bool moved = false;
    for (;;) {
        bool moved_now = poll_host(ledger);
        moved |= moved_now;
        if (wanted.reached(wanted.arg) || --polls == 0 ||
            atomic_load_explicit(&ledger->lock.waiters, memory_order_relaxed))
            return moved;
        if (!moved_now)
            mu_cpu_relax();
    }
}

static bool has_verdict_to_fetch(const mu_ledger *ledger) {
    return ledger->failure.is_announced && !mu_ledger_failure(ledger);
}

static bool poll_all(mu_ledger *ledger, goal wanted) {
    bool moved =
        MU_UNLIKELY(has_verdict_to_fetch(ledger)) && ledger->health.poll(ledger->health.self);
    if (mu_lock_try(&ledger->lock)) {
        moved |= poll_burst(ledger, wanted);
        mu_ledger_unlock(ledger);
    } else {
        mu_cpu_relax();
    }
    return poll_device(ledger) || moved;
}

/* Spinning pays only on a core that nobody else wants. How long a yield takes tells which kind
 * this is, with no setting and whatever else the machine runs. */
static void yield_and_learn(mu_ledger *ledger, int64_t start) {
    sched_yield();
    int64_t took = mu_now() - start;
    int64_t spin = took > SHARED_CORE ? 0 : MU_MIN(2 * spin_ns(ledger) + MU_US / 4, LONGEST_SPIN);
    atomic_store_explicit(&ledger->progress.spin_ns, spin, memory_order_relaxed);
    if (took > HOGGED_CORE)
        ledger->progress.no_yield_until_ns = start + took + NO_YIELD_SPAN;
    ledger->progress.shared_yields = took > SHARED_CORE ? ledger->progress.shared_yields + 1 : 0;
}

/* Ranks that yield to each other can stay on one core for tens of milliseconds, beside an idle one.
 * A thread that is woken is usually put on the idle core. */
static bool is_due_to_sleep(mu_ledger *ledger) {
    if (ledger->progress.shared_yields < SHARED_YIELDS_PER_SLEEP)
        return false;
    ledger->progress.shared_yields = 0;
    return true;
}

bool mu_progress_has_unattended_host_work(const mu_ledger *ledger) {
    return ledger->progress.unattended > ledger->progress.device_pending;
}

static void sleep_until_news(mu_ledger *ledger, goal wanted, int64_t until) {
    mu_event_count *wakeups = ledger->wakeups;
    uint32_t ticket = mu_event_count_prepare(wakeups);
    mu_ledger_lock(ledger);
    bool moved = poll_host(ledger) || wakeups != ledger->wakeups;
    mu_ledger_unlock(ledger);
    if (!moved && !wanted.reached(wanted.arg))
        mu_event_count_wait(wakeups, ticket, until);
}

/* A kernel that ends wakes nobody, so device work is looked at after a nap. If there is nothing
 * else, the sleep is a plain one: a peer would pay a system call to end it while submitting. */
static void rest(mu_ledger *ledger, goal wanted, int64_t idle_ns, int64_t now, int64_t deadline) {
    if (ledger->progress.device_pending == 0) {
        sleep_until_news(ledger, wanted, deadline);
        return;
    }
    int64_t until = MU_MIN(deadline, now + MU_MIN(idle_ns / WAIT_OVER_NAP, LONGEST_DEVICE_NAP));
    if (mu_progress_has_unattended_host_work(ledger))
        sleep_until_news(ledger, wanted, until);
    else
        mu_sleep_until(until);
}

static void note_caller(mu_ledger *ledger) {
    atomic_store_explicit(&ledger->progress.caller_drove, true, memory_order_relaxed);
}

static bool drive(mu_ledger *ledger, goal wanted, int64_t deadline, bool is_caller) {
    int64_t idle_since = 0;
    for (;;) {
        bool moved = poll_all(ledger, wanted);
        if (wanted.reached(wanted.arg))
            return true;
        int64_t now = mu_now();
        if (now >= deadline)
            return false;
        if (moved || !idle_since)
            idle_since = now;
        int64_t idle_ns = now - idle_since;
        bool yields = is_caller && now >= ledger->progress.no_yield_until_ns;
        if (moved || idle_ns < (yields ? spin_ns(ledger) : SPIN_WITHOUT_YIELD))
            continue;
        if (yields && idle_ns < SLEEP_AFTER && !is_due_to_sleep(ledger))
            yield_and_learn(ledger, now);
        else if (!is_caller && atomic_exchange(&ledger->progress.caller_drove, false))
            mu_sleep_until(
                now + NAP); /* a plain sleep, or each of the callers' operations would wake it */
        else
            rest(ledger, wanted, idle_ns, now, deadline);
    }
}

/* The caller has counted itself among the drivers. Close waits for that count, so it goes last. */
static void stop_driving(mu_ledger *ledger) {
    note_caller(ledger);
    if (ledger->progress.unattended > 0)
        mu_background_wake();
    ledger->progress.drivers--;
}

bool mu_progress_until(mu_ledger *ledger, bool (*reached)(const void *arg), const void *arg,
                       int64_t deadline) {
    if (reached(arg))
        return true;
    ledger->progress.drivers++;
    bool in_time = drive(ledger, (goal){reached, arg}, deadline, true);
    stop_driving(ledger);
    return in_time;
}

static bool is_over(const void *op) {
    return mu_op_is_over(op);
}

static bool is_submitted(const void *op) {
    return mu_op_get_state(op) >= MU_SUBMITTED;
}

static muster_status outcome(const mu_op *op) {
    return mu_op_get_state(op) == MU_FAILED ? mu_ledger_report(op->ledger, op) : MUSTER_OK;
}

muster_status mu_progress_await(mu_op *op, mu_op_state state, int64_t deadline) {
    atomic_store_explicit(&op->awaited, true, memory_order_relaxed);
    if (!mu_progress_until(op->ledger, state >= MU_DONE ? is_over : is_submitted, op, deadline))
        return MUSTER_PENDING;
    return outcome(op);
}

bool mu_progress_try_call(mu_op *op) {
    note_caller(op->ledger);
    if (!mu_op_is_over(op)) {
        mu_ledger_stamp(op);
        poll_burst(op->ledger, (goal){is_over, op});
    }
    return mu_op_get_state(op) == MU_DONE;
}

muster_status mu_progress_finish_call(mu_op *op) {
    mu_ledger *ledger = op->ledger;
    goal wanted = {is_over, op};
    ledger->progress.drivers++;
    mu_ledger_unlock(ledger);
    drive(ledger, wanted, MU_NEVER, true);
    muster_status status = outcome(op);
    if (status != MUSTER_OK) {
        mu_ledger_await_buffers(ledger);
        ledger->health.before_error(ledger->health.self);
    }
    stop_driving(ledger);
    return status;
}

void mu_progress_stand_in(mu_ledger *ledger, bool (*is_relieved)(const void *ledger)) {
    drive(ledger, (goal){is_relieved, ledger}, MU_NEVER, false);
}

void mu_progress_check_device(mu_ledger *ledger) {
    mu_ledger_lock(ledger);
    mu_ledger_drain(ledger);
    mu_ledger_unlock(ledger);
    poll_device(ledger);
    mu_sleep_until(mu_now() + LONGEST_DEVICE_NAP);
}
