#include "base/text.h"

#include "base/clock.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANK_RANGES = 16, LONGEST_ESCAPE = 6 };

void mu_text_add(mu_text *text, const char *format, ...) {
    size_t room = text->capacity - text->length;
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(text->data + text->length, room, format, arguments);
    va_end(arguments);
    if (wanted > 0)
        text->length += MU_MIN((size_t)wanted, room - 1);
}

/* The length of the well-formed multi-byte character at `at`, or 0. */
static int utf8_length(const unsigned char *at) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*at < 0xc2 || *at > 0xf4)
        return 0;
    int length = 2 + (*at >= 0xe0) + (*at >= 0xf0);
    uint32_t code = *at & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (at[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < smallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

/* Returns how many bytes it took. */
static int add_escaped(mu_text *text, const unsigned char *at) {
    int length = utf8_length(at);
    if (length == 2 && at[0] == 0xc2 && at[1] < 0xa0)
        mu_text_add(text, "\\u%04x", at[1]); /* terminals obey these as well */
    else if (length > 0)
        mu_text_add(text, "%.*s", length, (const char *)at);
    else if (*at == '"' || *at == '\\')
        mu_text_add(text, "\\%c", *at);
    else if (*at == '\n')
        mu_text_add(text, "\\n");
    else if (*at < 0x20 || *at >= 0x7f)
        mu_text_add(text, "\\u%04x", *at);
    else
        mu_text_add(text, "%c", *at);
    return MU_MAX(length, 1);
}

void mu_text_add_quoted(mu_text *text, const char *user_text) {
    mu_text_add(text, "\"");
    const unsigned char *at = (const unsigned char *)user_text;
    while (*at && text->capacity - text->length > LONGEST_ESCAPE + sizeof "...\"")
        at += add_escaped(text, at);
    mu_text_add(text, *at ? "...\"" : "\"");
}

void mu_text_add_duration(mu_text *text, int64_t ns) {
    int64_t ms = ns / MU_MS;
    if (ms < 1000)
        mu_text_add(text, "%" PRId64 " ms", ms);
    else
        mu_text_add(text, "%" PRId64 ".%" PRId64 " s", ms / 1000, ms % 1000 / 100);
}

typedef struct rank_set {
    int size;
    bool (*chosen)(int rank, const void *arg);
    const void *arg;
    int total;
} rank_set;

static void add_ranges(mu_text *text, const rank_set *set, const int *job_ranks) {
    mu_text_add(text, set->total == 1 ? "rank " : "ranks ");
    int listed = 0;
    for (int rank = 0, ranges = 0; rank < set->size && ranges < MOST_RANK_RANGES; rank++) {
        if (!set->chosen(rank, set->arg))
            continue;
        int first = rank;
        while (rank + 1 < set->size && set->chosen(rank + 1, set->arg) &&
               mu_job_rank(job_ranks, rank + 1) - 1 == mu_job_rank(job_ranks, rank))
            rank++;
        mu_text_add(text, "%s%d", ranges++ ? "," : "", mu_job_rank(job_ranks, first));
        if (rank > first)
            mu_text_add(text, "-%d", mu_job_rank(job_ranks, rank));
        listed += rank - first + 1;
    }
    if (listed < set->total)
        mu_text_add(text, " and %d more", set->total - listed);
}

int mu_text_add_job_ranks(mu_text *text, const int *job_ranks, int size,
                          bool (*chosen)(int rank, const void *arg), const void *arg) {
    rank_set set = {size, chosen, arg, 0};
    bool numbers_differ = false;
    for (int rank = 0; rank < size; rank++) {
        bool is_chosen = chosen(rank, arg);
        set.total += is_chosen;
        numbers_differ |= is_chosen && mu_job_rank(job_ranks, rank) != rank;
    }
    if (set.total > 0)
        add_ranges(text, &set, job_ranks);
    if (numbers_differ) {
        mu_text_add(text, " (group ");
        add_ranges(text, &set, NULL);
        mu_text_add(text, ")");
    }
    return set.total;
}

int mu_text_add_ranks(mu_text *text, int size, bool (*chosen)(int rank, const void *arg),
                      const void *arg) {
    return mu_text_add_job_ranks(text, NULL, size, chosen, arg);
}

bool mu_text_trim(const char *source, char *trimmed, size_t capacity) {
    while (isspace((unsigned char)*source))
        source++;
    size_t length = strlen(source);
    while (length > 0 && isspace((unsigned char)source[length - 1]))
        length--;
    if (length >= capacity)
        return false;
    memcpy(trimmed, source, length);
    trimmed[length] = '\0';
    return true;
}

bool mu_text_to_integer(const char *source, int64_t lowest, int64_t highest, int64_t *value) {
    char digits[32];
    if (!mu_text_trim(source, digits, sizeof digits))
        return false;
    char *end = NULL;
    errno = 0;
    long long parsed = strtoll(digits, &end, 10);
    if (errno || end == digits || *end || parsed < lowest || parsed > highest)
        return false;
    *value = parsed;
    return true;
}
