#include "common/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

bool cli_parse_integer(const char *text, int64_t lowest, int64_t highest, int64_t *value) {
    char *end = NULL;
    errno = 0;
    long long number = strtoll(text, &end, 10);
    bool is_number = errno == 0 && end != text && !end[strspn(end, " \t\r\n")];
    if (!is_number || number < lowest || number > highest)
        return false;
    *value = number;
    return true;
}

/* The bytes of the printable character at `at`, or 0. The rows are Unicode's well-formed sequences,
 * less the control characters. */
static size_t printable_length(const unsigned char *at) {
    static const struct {
        unsigned char first_low, first_high, second_low, second_high, length;
    } forms[] = {
        {0x20, 0x7e, 0x00, 0xff, 1}, {0xc2, 0xc2, 0xa0, 0xbf, 2}, {0xc3, 0xdf, 0x80, 0xbf, 2},
        {0xe0, 0xe0, 0xa0, 0xbf, 3}, {0xe1, 0xec, 0x80, 0xbf, 3}, {0xed, 0xed, 0x80, 0x9f, 3},
        {0xee, 0xef, 0x80, 0xbf, 3}, {0xf0, 0xf0, 0x90, 0xbf, 4}, {0xf1, 0xf3, 0x80, 0xbf, 4},
        {0xf4, 0xf4, 0x80, 0x8f, 4},
    };
    for (size_t i = 0; i < sizeof forms / sizeof forms[0]; i++) {
        if (at[0] < forms[i].first_low || at[0] > forms[i].first_high ||
            at[1] < forms[i].second_low || at[1] > forms[i].second_high)
            continue;
        for (size_t next = 2; next < forms[i].length; next++) {
            if ((at[next] & 0xc0) != 0x80)
                return 0;
        }
        return forms[i].length;
    }
    return 0;
}

static void print_escaped(FILE *to, const char *text, const char *after_backslash) {
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = printable_length(at);
        if (strchr(after_backslash, *at))
            fputc('\\', to);
        if (length > 0)
            fwrite(at, 1, length, to);
        else if (*at == '\n')
            fputs("\\n", to);
        else
            fprintf(to, "\\u%04x", *at);
        at += length > 0 ? length : 1;
    }
}

void cli_print_quoted(FILE *to, const char *text) {
    fputc('"', to);
    print_escaped(to, text, "\"\\");
    fputc('"', to);
}

void cli_print_plain(FILE *to, const char *text) {
    print_escaped(to, text, "");
}
