#include "bench/sizes.h"
#include "support/test.h"

#include <string.h>

static bench_sizes parse(const char *text) {
    bench_sizes sizes = {0};
    const char *problem = bench_sizes_add(&sizes, text);
    if (problem)
        FAIL("%s: %s", text, problem);
    return sizes;
}

static const char *refusal(const char *text) {
    const char *problem = bench_sizes_add(&(bench_sizes){0}, text);
    if (!problem)
        FAIL("%s was accepted", text);
    return problem;
}

TEST(units_are_powers_of_two_in_either_case) {
    CHECK_EQ(parse("0").bytes[0], 0);
    CHECK_EQ(parse("4100").bytes[0], 4100);
    CHECK_EQ(parse("8B").bytes[0], 8);
    CHECK_EQ(parse("4k").bytes[0], 4096);
    CHECK_EQ(parse("64M").bytes[0], 64 << 20);
    CHECK_EQ(parse("64MiB").bytes[0], 64 << 20);
    CHECK_EQ(parse("5gib").bytes[0], INT64_C(5) << 30);
    CHECK_EQ(parse("1T").bytes[0], INT64_C(1) << 40);
}

TEST(a_range_holds_both_its_ends) {
    CHECK_EQ(parse("8:1K").count, 8);
    CHECK_EQ(parse("8:8").count, 1);
    bench_sizes sizes = parse("8:100:4");
    CHECK_EQ(sizes.count, 3);
    CHECK(sizes.bytes[0] == 8 && sizes.bytes[1] == 32 && sizes.bytes[2] == 100);
}

TEST(bad_sizes_are_explained) {
    CHECK_TEXT(refusal(""), "whole number");
    CHECK_TEXT(refusal("-8"), "whole number");
    CHECK_TEXT(refusal("8:"), "whole number");
    CHECK_TEXT(refusal("1.5M"), "whole number");
    CHECK_TEXT(refusal("64MB"), "MiB");
    CHECK_TEXT(refusal("64Mi"), "MiB");
    CHECK_TEXT(refusal("1025G"), "1 TiB");
    CHECK_TEXT(refusal("99999999999999999999999"), "1 TiB");
    CHECK_TEXT(refusal("0:8"), "above 0");
    CHECK_TEXT(refusal("16:8"), "below its start");
    CHECK_TEXT(refusal("8:16:1"), "factor");
    CHECK_TEXT(refusal("8:16:2:2"), "FIRST:LAST");
}

TEST(the_list_has_a_limit) {
    bench_sizes sizes = {0};
    for (int i = 0; i < BENCH_MOST_SIZES - 1; i++)
        CHECK(!bench_sizes_add(&sizes, "8"));
    CHECK_TEXT(bench_sizes_add(&sizes, "8:1M"), "256");
    CHECK_EQ(sizes.count, BENCH_MOST_SIZES);
}

TEST(sizes_print_exactly) {
    char text[32];
    CHECK(!strcmp(bench_size_text(0, text, sizeof text), "0 B"));
    CHECK(!strcmp(bench_size_text(4100, text, sizeof text), "4100 B"));
    CHECK(!strcmp(bench_size_text(1536 << 10, text, sizeof text), "1536 KiB"));
}
