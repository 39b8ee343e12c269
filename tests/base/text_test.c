#include "base/text.h"
#include "support/test.h"

#include <string.h>

static const char *quoted(const char *user_text, size_t capacity) {
    static char storage[128];
    mu_text text = mu_text_in(storage, capacity);
    mu_text_add_quoted(&text, user_text);
    return storage;
}

TEST(quoting_escapes_what_could_forge_a_line_or_break_json) {
    CHECK(!strcmp(quoted("a\"b\\c\n\x1b[0m%s", 128), "\"a\\\"b\\\\c\\n\\u001b[0m%s\""));
    CHECK(!strcmp(quoted("gr\xc3\xbc\xc3\x9f", 128), "\"gr\xc3\xbc\xc3\x9f\""));
    CHECK(!strcmp(quoted("\xff\xed\xa0\x80", 128), "\"\\u00ff\\u00ed\\u00a0\\u0080\""));
}

TEST(a_quoted_text_that_is_cut_still_ends_in_a_quote) {
    CHECK(!strcmp(quoted("abcdefghijklmnopqrstuvwxyz", 16), "\"abcd...\""));
}

static bool is_in_mask(int rank, const void *mask) {
    return *(const uint64_t *)mask >> rank & 1;
}

static const char *ranks(uint64_t mask) {
    static char storage[128];
    mu_text text = MU_TEXT(storage);
    mu_text_add_ranks(&text, 64, is_in_mask, &mask);
    return storage;
}

TEST(ranks_are_listed_as_ranges) {
    CHECK(!strcmp(ranks(0), ""));
    CHECK(!strcmp(ranks(4), "rank 2"));
    CHECK(!strcmp(ranks(11), "ranks 0-1,3"));
    CHECK_TEXT(ranks(0x5555555555555555), "ranks 0,2,4,", ",30 and 16 more");
}

TEST(integers_allow_spaces_and_nothing_else) {
    int64_t value = 0;
    CHECK(mu_text_to_integer(" 42\r\n", 0, 100, &value) && value == 42);
    const char *const bad[] = {"", "4 2", "12x", "101", "-1", "1e2", "99999999999999999999"};
    for (size_t i = 0; i < MU_LENGTH(bad); i++)
        CHECK(!mu_text_to_integer(bad[i], 0, 100, &value));
}
