/* Building sentences in fixed storage, so that reporting an error cannot itself fail. What does not
 * fit is cut. */
#ifndef MU_BASE_TEXT_H
#define MU_BASE_TEXT_H

#include "base/compiler.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct mu_text {
    char *data;
    size_t capacity;
    size_t length;
} mu_text;

static inline mu_text mu_text_in(char *storage, size_t capacity) {
    storage[0] = '\0';
    return (mu_text){.data = storage, .capacity = capacity};
}

#define MU_TEXT(array) mu_text_in(array, sizeof(array))

void mu_text_add(mu_text *text, const char *format, ...) MU_PRINTF(2, 3);
/* A user's text in double quotes, escaped as a JSON string. Control characters and bytes that are
 * not UTF-8 cannot forge a log line or break a parser. */
void mu_text_add_quoted(mu_text *text, const char *user_text);
/* "250 ms", "12.5 s". */
void mu_text_add_duration(mu_text *text, int64_t ns);

/* A rank's number in the whole job. NULL means that the group is the whole job, and
 * MUSTER_ANY_RANK stays as it is. */
static inline int mu_job_rank(const int *job_ranks, int rank) {
    return job_ranks && rank >= 0 ? job_ranks[rank] : rank;
}

/* "rank 2" or "ranks 0-1,3" for the ranks below `size` that `chosen` picks; returns how many. */
int mu_text_add_ranks(mu_text *text, int size, bool (*chosen)(int rank, const void *arg),
                      const void *arg);
/* The same by their numbers in the job, as in "ranks 4,6 (group ranks 0-1)". */
int mu_text_add_job_ranks(mu_text *text, const int *job_ranks, int size,
                          bool (*chosen)(int rank, const void *arg), const void *arg);

/* Copies `source` without the spaces around it; false if that does not fit. */
bool mu_text_trim(const char *source, char *trimmed, size_t capacity);
/* A decimal number in [lowest, highest], with nothing but spaces around it. */
bool mu_text_to_integer(const char *source, int64_t lowest, int64_t highest, int64_t *value);

#endif
