/* Reads JSON where it lies. Once json_check has passed a text, nothing else here can fail on it. */
#ifndef CLI_TRACE_JSON_H
#define CLI_TRACE_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define JSON_DEEPEST 32

/* The text of one value. One that is absent has no start. */
typedef struct json {
    const char *start;
    const char *end;
} json;

/* text[length] must be NUL. Returns NULL and sets `value`, or returns what is wrong and sets
 * value->end to where. */
const char *json_check(const char *text, size_t length, json *value);

bool json_is_string(json value);
bool json_is_array(json value);
bool json_is_object(json value);
/* The item after `previous` in an array; the first if `previous` is absent. */
json json_next(json array, json previous);
json json_member(json object, const char *key);

/* These return false for a value of another kind, or one that does not fit. */
bool json_to_number(json value, double lowest, double highest, double *number);
bool json_to_integer(json value, int64_t lowest, int64_t highest, int64_t *integer);
bool json_to_text(json value, char *text, size_t capacity);

#endif
