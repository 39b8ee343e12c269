/* The test harness. It has no dependencies because GPU hosts often have no network.
 *
 * Each TEST runs in a process of its own, which a failed check ends. A program runs the tests whose
 * names contain one of its arguments, or all. */
#ifndef TESTS_SUPPORT_TEST_H
#define TESTS_SUPPORT_TEST_H

#include "muster.h"

#include <stdbool.h>

#define TEST(name)                                                   \
    static void name(void);                                          \
    __attribute__((constructor)) static void register_##name(void) { \
        test_register(#name, name);                                  \
    }                                                                \
    static void name(void)

#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define CHECK_EQ(actual, expected) \
    test_check_equal(__FILE__, __LINE__, #actual, (int64_t)(actual), (int64_t)(expected))
#define CHECK_OK(call) test_check_status(__FILE__, __LINE__, #call, (call), MUSTER_OK)
#define CHECK_STATUS(call, status) test_check_status(__FILE__, __LINE__, #call, (call), (status))
/* The text holds each of the pieces. */
#define CHECK_TEXT(text, ...) \
    test_check_text(__FILE__, __LINE__, (text), (const char *const[]){__VA_ARGS__, NULL})
/* The call fails with `status`, and its message holds each of the pieces. */
#define CHECK_ERROR(call, status, ...) \
    (CHECK_STATUS(call, status), CHECK_TEXT(muster_last_error(), __VA_ARGS__))

void test_register(const char *name, void (*body)(void));
_Noreturn void test_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* From the test's own process, not from a rank. */
_Noreturn void test_skip(const char *reason);
/* A test that takes longer counts as hung. The default is 120 s. */
void test_allow_seconds(unsigned seconds);
void test_check_equal(const char *file, int line, const char *what, int64_t actual,
                      int64_t expected);
void test_check_status(const char *file, int line, const char *what, muster_status actual,
                       muster_status expected);
void test_check_text(const char *file, int line, const char *text, const char *const *pieces);

void test_sleep_ms(int64_t ms);
/* How many threads of this process have a name that begins so. */
int test_count_threads(const char *name);
/* Zeroed memory, or the test fails. */
void *test_alloc(size_t bytes);
/* A folder that is removed when the test ends. */
const char *test_folder(void);
/* A number from the environment, for seeds and longer runs. */
int64_t test_knob(const char *variable, int64_t fallback);
/* A seeded generator. */
uint64_t test_random(uint64_t *state);
/* Bytes that differ with the seed and the position. */
void test_fill(void *data, size_t bytes, uint64_t seed);
bool test_holds(const void *data, size_t bytes, uint64_t seed);

#endif
