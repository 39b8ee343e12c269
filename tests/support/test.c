#include "support/test.h"

#include "base/clock.h"
#include "base/compiler.h"

#include <dirent.h>
#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_TESTS = 256, EXIT_SKIPPED = 77, DEFAULT_SECONDS = 120 };
typedef enum outcome { PASSED, FAILED, SKIPPED } outcome;

static struct {
    const char *name;
    void (*body)(void);
} tests[MOST_TESTS];
static int test_count;
static char folder[64];

void test_register(const char *name, void (*body)(void)) {
    CHECK(test_count < MOST_TESTS);
    tests[test_count].name = name;
    tests[test_count++].body = body;
}

void test_fail(const char *file, int line, const char *format, ...) {
    char message[4096];
    const char *rank = getenv("RANK");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s%s%s%s\n", file, line, rank ? "on rank " : "", rank ? rank : "",
            rank ? ": " : "", message);
    _exit(EXIT_FAILURE);
}

void test_skip(const char *reason) {
    fprintf(stderr, "skipping: %s\n", reason);
    _exit(EXIT_SKIPPED);
}

void test_allow_seconds(unsigned seconds) {
    alarm(seconds);
}

void test_check_equal(const char *file, int line, const char *what, int64_t actual,
                      int64_t expected) {
    if (actual != expected)
        test_fail(file, line, "%s is %" PRId64 ", not %" PRId64, what, actual, expected);
}

void test_check_status(const char *file, int line, const char *what, muster_status actual,
                       muster_status expected) {
    if (actual != expected)
        test_fail(file, line, "%s gave %s, not %s; last error: %s", what,
                  muster_status_name(actual), muster_status_name(expected), muster_last_error());
}

void test_check_text(const char *file, int line, const char *text, const char *const *pieces) {
    for (; *pieces; pieces++) {
        if (!strstr(text, *pieces))
            test_fail(file, line, "no '%s' in: %s", *pieces, text);
    }
}

void test_sleep_ms(int64_t ms) {
    mu_sleep_until(mu_deadline_in(ms));
}

int test_count_threads(const char *name) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    CHECK(tasks);
    for (const struct dirent *task; (task = readdir(tasks));) {
        char path[300], found[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "re");
        count += file && fgets(found, sizeof found, file) && !strncmp(found, name, strlen(name));
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return count;
}

void *test_alloc(size_t bytes) {
    void *data = calloc(1, MU_MAX(bytes, 1));
    CHECK(data);
    return data;
}

const char *test_folder(void) {
    return folder;
}

int64_t test_knob(const char *variable, int64_t fallback) {
    const char *value = getenv(variable);
    return value ? strtoll(value, NULL, 10) : fallback;
}

uint64_t test_random(uint64_t *state) {
    uint64_t value = *state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ (value >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    value = (value ^ (value >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    return value ^ (value >> 32);
}

void test_fill(void *data, size_t bytes, uint64_t seed) {
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        uint64_t word = test_random(&seed);
        if (bytes - at >= sizeof word)
            memcpy((char *)data + at, &word, sizeof word);
        else
            memcpy((char *)data + at, &word, bytes - at);
    }
}

bool test_holds(const void *data, size_t bytes, uint64_t seed) {
    void *expected = test_alloc(bytes);
    test_fill(expected, bytes, seed);
    bool equal = bytes == 0 || memcmp(data, expected, bytes) == 0;
    free(expected);
    return equal;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    return remove(path);
}

static outcome run_test(void (*body)(void)) {
    snprintf(folder, sizeof folder, "/tmp/muster-test-XXXXXX");
    CHECK(mkdtemp(folder));
    fflush(NULL);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* If the shell that started us leaves while a rank is stopped, its group gets SIGHUP. */
        setpgid(0, 0);
        test_allow_seconds(DEFAULT_SECONDS);
        body();
        exit(EXIT_SUCCESS);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    if (WIFSIGNALED(status))
        printf("%s\n", WTERMSIG(status) == SIGALRM ? "hung" : strsignal(WTERMSIG(status)));
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED)
        return SKIPPED;
    return status == 0 ? PASSED : FAILED;
}

static bool is_chosen(const char *name, int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (strstr(name, argv[i]))
            return true;
    }
    return argc == 1;
}

static void keep_traffic_on_loopback(void) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("GLOO_SOCKET_IFNAME", "lo", 1);
}

int main(int argc, char **argv) {
    static const char *const labels[] = {"ok  ", "FAIL", "skip"};
    int totals[MU_LENGTH(labels)] = {0};
    keep_traffic_on_loopback();
    for (int i = 0; i < test_count; i++) {
        if (!is_chosen(tests[i].name, argc, argv))
            continue;
        int64_t start = mu_now();
        outcome result = run_test(tests[i].body);
        printf("%s %s (%" PRId64 " ms)\n", labels[result], tests[i].name,
               (mu_now() - start) / MU_MS);
        totals[result]++;
    }
    printf("%d passed, %d failed, %d skipped\n", totals[PASSED], totals[FAILED], totals[SKIPPED]);
    return totals[FAILED] > 0 || totals[PASSED] + totals[SKIPPED] == 0;
}

#ifdef __SANITIZE_THREAD__
/* Any thread that ends may free the thread-local storage of earlier ones, when libc trims its cache
 * of stacks. It does so under a lock that ThreadSanitizer cannot see. */
const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void) {
    return "race:_dl_deallocate_tls\n";
}
#endif
