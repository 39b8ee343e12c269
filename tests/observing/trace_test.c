/* `muster trace` on files. The fixture is a real job's dump, and must open for ever as it is. */
#include "base/compiler.h"
#include "observing/programs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char version_1[] = FIXTURES "/version-1";
static const char rank_0[] = FIXTURES "/version-1/rank_0.json";

TEST(a_version_1_dump_opens) {
    enter_test_folder();
    const char *summary = MUSTER(0, "trace", "-o", "out.json", version_1);
    CHECK_TEXT(summary, "group \"dp\"", "size 3", "rank 2 (host n1, pid ",
               "failed: all_reduce #3: rank 1 passed 512 x f32", "wrote 3 dumps");
    CHECK_EQ(occurrences(summary, "all_reduce #3, failed"), 3);
    const char *merged = file_text("out.json");
    CHECK_EQ(occurrences(merged, "\"ph\":\"X\""), 14);
    CHECK_EQ(occurrences(merged, "process_name"), 3);
    CHECK_EQ(occurrences(merged, "\"count\":512"), 1);
}

static void write_dump(const char *path, int rank, const char *origin, const char *dumped,
                       const char *events) {
    char text[1024];
    int length = snprintf(text, sizeof text,
                          "{\"muster\":{\"version\":1,\"group\":\"g\\u00e9\\ud83d\\ude00\\/"
                          "\",\"group_id\":\"00000000000000ab\",\"rank\":%d,"
                          "\"world_size\":6,\"host\":\"n%d\",\"pid\":7,\"origin_ns\":\"%s\","
                          "\"dumped_ns\":\"%s\",\"error\":\"\","
                          "\"later\":[{},null,true,-1e3]},\"traceEvents\":[%s]}",
                          rank, rank, origin, dumped, events);
    write_file(path, text, length);
}

#define EVENT(name)                  \
    "{\"ph\":\"X\",\"name\":\"" name \
    "\",\"tid\":1,\"ts\":2.5,\"dur\":1,\"args\":{\"state\":\"done\"}}"

TEST(ranks_share_one_clock_to_the_nanosecond) {
    enter_test_folder();
    write_dump("a", 3, "1800000000000000000", "1800000001000000000", EVENT("early"));
    write_dump("b", 1, "1800000000000007001", "1800000001000000000", EVENT("late"));
    CHECK_TEXT(MUSTER(0, "trace", "a", "b"), "group \"gé😀/\"", "rank 0: no dump", "rank 2: no dump",
               "ranks 4-5: no dump");
    CHECK_TEXT(file_text("muster-trace.json"), "\"late\",\"pid\":1,\"tid\":3,\"ts\":9.501,",
               "\"early\",\"pid\":2,\"tid\":4,\"ts\":2.500,");
}

TEST(of_two_dumps_of_a_rank_the_later_counts) {
    enter_test_folder();
    write_dump("old", 0, "5", "8", "");
    write_dump("new", 0, "5", "9", EVENT("fresh"));
    CHECK_TEXT(MUSTER(0, "trace", "old", "new", "old"), "fresh, done", "wrote 1 dump ");
    CHECK_TEXT(MUSTER(0, "trace", "old"), "no operations");
}

/* Writes the fixture to "edited" with its first `old` replaced. */
static void edit_fixture(const char *old, const char *new) {
    const char *text = file_text(rank_0), *at = strstr(text, old);
    char *edited = NULL;
    CHECK(at);
    int length = asprintf(&edited, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old));
    CHECK(length > 0);
    write_file("edited", edited, length);
    free(edited);
}

TEST(an_editors_marks_and_spaces_do_no_harm) {
    enter_test_folder();
    edit_fixture("{\"muster\":{", "\xef\xbb\xbf\r\n{\r\n\t\"muster\" : {\r\n");
    CHECK_TEXT(MUSTER(0, "trace", "edited"), "all_reduce #3, failed");
}

TEST(damage_is_named) {
    static const char *const edits[][3] = {
        {"\"version\":1", "\"version\":2", "version 2, and this muster reads up to 1"},
        {"\"muster\"", "\"other\"", "not a dump"},
        {"\"rank\":0", "\"rank\":3", "no valid \"rank\""},
        {"\"rank\":0", "\"rank\":0.5", "no valid \"rank\""},
        {"\"world_size\":3", "\"world_size\":1e99", "no valid \"world_size\""},
        {"\"origin_ns\":\"", "\"origin_ns\":\"-", "no valid \"origin_ns\""},
        {"\"traceEvents\"", "\"events\"", "no list of \"traceEvents\""},
        {"\"tid\":1", "\"tid\":99999999", "operation 1 has no valid \"tid\""},
        {"\"done\"", "\"DONE\"", "operation 1 has no valid \"state\""},
        {"\"dur\":", "\"dur\":-1,\"x\":", "operation 1 has no valid \"dur\""},
        {"\"dp\"", "\"d\xe9p\"", "not UTF-8 (line 1"},
        {"\"dp\"", "\"d\\x\"", "bad escape"},
        {"\"dp\"", "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "nests too deeply"},
        {"\n]}", "\n]}{}", "something follows its end"},
        {"\n]}", ",\n]}", "a value was expected"},
    };
    enter_test_folder();
    for (size_t i = 0; i < MU_LENGTH(edits); i++) {
        edit_fixture(edits[i][0], edits[i][1]);
        CHECK_TEXT(MUSTER(1, "trace", "edited"), "\"edited\"", edits[i][2]);
    }
    CHECK_EQ(count_paths("muster-trace.json"), 0);
}

TEST(every_truncation_is_refused_and_no_changed_byte_crashes) {
    enter_test_folder();
    char *text = strdup(file_text(rank_0)), path[48];
    CHECK(text && mkdir("cut", 0700) == 0 && mkdir("changed", 0700) == 0);
    size_t length = strlen(text) - 1;
    uint64_t state = 1;
    for (size_t at = 1; at < length; at++) {
        snprintf(path, sizeof path, "cut/rank_%zu.json", at);
        write_file(path, text, at);
        char kept = text[at];
        text[at] = (char)test_random(&state);
        snprintf(path, sizeof path, "changed/rank_%zu.json", at);
        write_file(path, text, length);
        text[at] = kept;
    }
    CHECK_EQ(occurrences(MUSTER(1, "trace", "cut"), "muster trace: \"cut/"), length - 1);
    CHECK_TEXT(MUSTER(1, "trace", "changed"), "damaged", "wrote ");
    free(text);
}

TEST(foreign_files_are_named_and_the_rest_is_merged) {
    enter_test_folder();
    MUSTER(0, "trace", "-o", "merged", version_1);
    write_file("empty", "", 0);
    write_file("pickle", "\x80\x02}.", 4);
    write_file("gzip", "\x1f\x8b\x08", 3);
    write_file("wide", "\xff\xfe{\0}\0", 6);
    write_file("huge", "{", 1);
    CHECK(truncate("huge", 65 << 20) == 0 && mkdir("bare", 0700) == 0 && mkfifo("pipe", 0600) == 0);
    CHECK_TEXT(MUSTER(1, "trace", "merged", "empty", "pickle", "gzip", "wide", "huge", "bare",
                      "pipe", "absent", rank_0),
               "merged already", "it is empty", "for torchfrtrace", "gunzip", "UTF-16",
               "at most 64 MiB", "no file called rank_N.json", "not a regular file",
               "\"absent\": No such file", "wrote 1 dump ");
}

TEST(the_output_never_replaces_a_dump_and_its_errors_show) {
    enter_test_folder();
    write_dump("rank_0.json", 0, "5", "8", "");
    CHECK_TEXT(MUSTER(1, "trace", "-o", "rank_0.json", "."), "one of the dumps");
    CHECK_TEXT(MUSTER(1, "trace", "-o", "absent/out", "."), "cannot write", "No such file");
    CHECK_TEXT(MUSTER(1, "trace", "-o", "/dev/full", "."), "cannot write", "No space");
    unsetenv("MUSTER_TRACE_DIR");
    CHECK_TEXT(MUSTER(2, "trace"), "MUSTER_TRACE_DIR", "usage");
}
