/* The checks of the lock order. */
#include "base/lock.h"
#include "support/test.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static mu_lock inner, ledger = {.level = MU_LOCK_LEDGER}, sibling = {.level = MU_LOCK_LEDGER};

static void check_aborts(void (*misuse)(void), const char *complaint) {
    char text[512] = "";
    int ends[2], status = 0;
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        dup2(ends[1], STDERR_FILENO);
        misuse();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    CHECK_EQ(WTERMSIG(status), SIGABRT);
    CHECK(read(ends[0], text, sizeof text - 1) > 0);
    CHECK_TEXT(text, complaint);
}

static void go_upwards(void) {
    mu_lock_take(&inner);
    mu_lock_take(&ledger);
}

static void hold_two_ledgers(void) {
    mu_lock_take(&sibling);
    mu_lock_take(&ledger);
}

static void block_under_a_ledger(void) {
    CHECK(mu_lock_try(&ledger));
    mu_lock_assert_may_block();
}

static void pass_the_limit(void) {
    mu_lock_limit_thread(MU_LOCK_INNER);
    mu_lock_take(&ledger);
}

static void go_without(void) {
    mu_lock_assert_held(&ledger);
}

TEST(a_broken_rule_aborts_and_is_named) {
#ifndef MU_CHECK_LOCKS
    test_skip("only debug and sanitizer builds check the lock order");
#endif
    check_aborts(go_upwards, "waits for a ledger's lock, but holds an inner lock");
    check_aborts(hold_two_ledgers, "waits for a ledger's lock, but holds a ledger's lock");
    check_aborts(block_under_a_ledger, "a call that can block, but holds a ledger's lock");
    check_aborts(pass_the_limit, "may wait for nothing above an inner lock");
    check_aborts(go_without, "needs a ledger's lock, but does not hold it");
}
