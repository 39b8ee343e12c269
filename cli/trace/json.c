#include "trace/json.h"

#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"
#define ESCAPE_LETTERS "\"\\/bfnrt"
#define ESCAPED_BYTES "\"\\/\b\f\n\r\t"

typedef struct scanner {
    const char *at;
    const char *problem;
} scanner;

static const char *past_spaces(const char *at) {
    while (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')
        at++;
    return at;
}

static bool refuse(scanner *s, const char *problem) {
    s->problem = problem;
    return false;
}

static bool take(scanner *s, const char *choices) {
    bool matches = *s->at && strchr(choices, *s->at);
    s->at += matches;
    return matches;
}

static bool take_token(scanner *s, const char *choices) {
    s->at = past_spaces(s->at);
    return take(s, choices);
}

/* The bounds on the second byte exclude overlong forms, surrogates and what lies past Unicode. */
static bool scan_multibyte(scanner *s) {
    const unsigned char *bytes = (const unsigned char *)s->at;
    unsigned lowest = bytes[0] == 0xe0 ? 0xa0 : bytes[0] == 0xf0 ? 0x90 : 0x80;
    unsigned highest = bytes[0] == 0xed ? 0x9f : bytes[0] == 0xf4 ? 0x8f : 0xbf;
    int length = 2 + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    bool valid = bytes[0] >= 0xc2 && bytes[0] <= 0xf4 && bytes[1] >= lowest && bytes[1] <= highest;
    for (int i = 2; valid && i < length; i++)
        valid = bytes[i] >> 6 == 2;
    s->at += valid ? length : 0;
    return valid || refuse(s, "the text is not UTF-8");
}

static bool scan_escape(scanner *s) {
    bool valid = take(s, ESCAPE_LETTERS) || (take(s, "u") && strspn(s->at, HEX_DIGITS) >= 4);
    return valid || refuse(s, "a string has a bad escape");
}

static bool scan_rest_of_string(scanner *s) {
    for (bool valid = true; valid;) {
        unsigned char byte = *s->at;
        if (byte < ' ')
            return refuse(s, "a string has a control character in it");
        s->at += byte < 0x80;
        if (byte == '"')
            return true;
        valid = byte >= 0x80 ? scan_multibyte(s) : byte != '\\' || scan_escape(s);
    }
    return false;
}

static bool take_digits(scanner *s) {
    size_t count = strspn(s->at, DIGITS);
    s->at += count;
    return count > 0;
}

static bool scan_number(scanner *s) {
    take(s, "-");
    bool valid = (take(s, "0") || take_digits(s)) && (!take(s, ".") || take_digits(s));
    if (valid && take(s, "eE")) {
        take(s, "+-");
        valid = take_digits(s);
    }
    return valid || refuse(s, "a value was expected");
}

static bool scan_scalar(scanner *s) {
    static const char *const words[] = {"true", "false", "null"};
    if (take(s, "\""))
        return scan_rest_of_string(s);
    for (size_t i = 0; i < sizeof words / sizeof words[0]; i++) {
        if (*s->at == words[i][0] && strncmp(s->at, words[i], strlen(words[i])) == 0) {
            s->at += strlen(words[i]);
            return true;
        }
    }
    return scan_number(s);
}

static bool scan_key(scanner *s) {
    if (!take_token(s, "\""))
        return refuse(s, "a name in double quotes was expected");
    return scan_rest_of_string(s) && (take_token(s, ":") || refuse(s, "a colon was expected"));
}

/* NOLINTNEXTLINE(misc-no-recursion): JSON_DEEPEST bounds it */
static bool scan_value(scanner *s, int depth) {
    if (!take_token(s, "[{"))
        return scan_scalar(s);
    bool is_object = s->at[-1] == '{';
    const char *closer = is_object ? "}" : "]";
    if (depth == JSON_DEEPEST)
        return refuse(s, "it nests too deeply");
    if (take_token(s, closer))
        return true;
    do {
        if ((is_object && !scan_key(s)) || !scan_value(s, depth + 1))
            return false;
    } while (take_token(s, ","));
    return take(s, closer) || refuse(s, "a comma or a closing bracket was expected");
}

const char *json_check(const char *text, size_t length, json *value) {
    scanner s = {text, NULL};
    bool valid = scan_value(&s, 0);
    *value = (json){past_spaces(text), s.at};
    if (!valid)
        return s.at == text + length ? "it is cut short" : s.problem;
    return past_spaces(s.at) == text + length ? NULL : "something follows its end";
}

bool json_is_string(json value) {
    return value.start && *value.start == '"';
}

bool json_is_array(json value) {
    return value.start && *value.start == '[';
}

bool json_is_object(json value) {
    return value.start && *value.start == '{';
}

/* In an object, keys and their values take turns. */
json json_next(json array, json previous) {
    scanner s = {previous.start ? previous.end : array.start + 1, NULL};
    if (take_token(&s, "]}"))
        return (json){NULL, NULL};
    take(&s, ",:");
    const char *start = past_spaces(s.at);
    scan_value(&s, 0);
    return (json){start, s.at};
}

json json_member(json object, const char *key) {
    json name, value = {NULL, NULL};
    while (json_is_object(object) && (name = json_next(object, value)).start) {
        char text[32];
        value = json_next(object, name);
        if (json_to_text(name, text, sizeof text) && strcmp(text, key) == 0)
            return value;
    }
    return (json){NULL, NULL};
}

bool json_to_number(json value, double lowest, double highest, double *number) {
    if (!value.start || !strchr("-" DIGITS, *value.start))
        return false;
    *number = strtod(value.start, NULL);
    return *number >= lowest && *number <= highest;
}

bool json_to_integer(json value, int64_t lowest, int64_t highest, int64_t *integer) {
    double number = 0;
    if (!json_to_number(value, (double)lowest, (double)highest, &number))
        return false;
    *integer = (int64_t)number;
    return (double)*integer == number;
}

static uint32_t read_hex4(const char *at) {
    char digits[5] = {at[0], at[1], at[2], at[3], '\0'};
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* `*at` is past the "\u". NUL and half a surrogate pair become the replacement character. */
static uint32_t read_code_point(const char **at) {
    uint32_t code = read_hex4(*at);
    *at += 4;
    uint32_t low = strncmp(*at, "\\u", 2) == 0 ? read_hex4(*at + 2) : 0;
    if (code >> 10 == 0xd800 >> 10 && low >> 10 == 0xdc00 >> 10) {
        *at += 6;
        return 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
    }
    return code == 0 || code >> 11 == 0xd800 >> 11 ? 0xfffd : code;
}

static size_t write_utf8(uint32_t code, char *bytes) {
    size_t length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3f));
    bytes[0] = (char)(length == 1 ? code : (0xff00 >> length) | code);
    return length;
}

bool json_to_text(json value, char *text, size_t capacity) {
    if (!json_is_string(value))
        return false;
    size_t length = 0;
    for (const char *at = value.start + 1; at < value.end - 1;) {
        char bytes[4] = {*at++};
        size_t count = 1;
        if (bytes[0] == '\\' && *at++ == 'u')
            count = write_utf8(read_code_point(&at), bytes);
        else if (bytes[0] == '\\')
            bytes[0] = ESCAPED_BYTES[strcspn(ESCAPE_LETTERS, (char[]){at[-1], '\0'})];
        if (length + count >= capacity)
            return false;
        memcpy(text + length, bytes, count);
        length += count;
    }
    text[length] = '\0';
    return true;
}
