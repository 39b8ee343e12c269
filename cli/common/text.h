/* Reading numbers that users type, and printing text that they chose. */
#ifndef CLI_COMMON_TEXT_H
#define CLI_COMMON_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* A decimal number in [lowest, highest], with nothing but spaces around it. */
bool cli_parse_integer(const char *text, int64_t lowest, int64_t highest, int64_t *value);

/* As a JSON string, which is also safe on a terminal. */
void cli_print_quoted(FILE *to, const char *text);
/* Without quotes. Only control characters and bytes that are not UTF-8 are escaped. */
void cli_print_plain(FILE *to, const char *text);

#endif
