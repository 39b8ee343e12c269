/* Running programs, and reading what they leave. Results last until the next call. */
#ifndef TESTS_OBSERVING_PROGRAMS_H
#define TESTS_OBSERVING_PROGRAMS_H

#include "support/job.h"

enum { PROGRAM_ABSENT = 127 };

/* Returns the exit status. */
int run_program(const char *const *words);
/* Its stdout and stderr together. */
const char *program_output(void);
/* Fails the test on another exit status, and returns the output. */
const char *expect_exit(int status, const char *const *words);

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define MUSTER(status, ...) expect_exit(status, WORDS(MUSTER_PROGRAM, __VA_ARGS__))

const char *file_text(const char *path);
void write_file(const char *path, const char *text, size_t length);
/* How many paths match a shell pattern, and the first that does. */
size_t count_paths(const char *pattern);
const char *first_path(const char *pattern);
int occurrences(const char *text, const char *piece);

/* Makes the test's folder the working directory. */
void enter_test_folder(void);

#endif
