/* `muster bench` from the outside. */
#include "command.h"

#include <string.h>

#define ONCE " --batches 1 --iterations 1"

TEST(every_operation_runs_and_is_verified) {
    const char *table = run_command(0, "muster bench -n 3 all -s 12,100K --style all" ONCE);
    CHECK_EQ(count_pieces(table, "verified"), 15 * 2 * 2);
    CHECK_TEXT(table, "3 ranks", "algbw", "busbw", "\nbarrier ", "\nall_to_all_v ", "handle");
    CHECK(!strchr(table, '\r')); /* progress is for terminals */
}

TEST(every_dtype_and_op_is_verified) {
    const char *table = run_command(0, "muster bench -n 3 -s 9000 -d all -o all" ONCE);
    int impossible = 6 * 3 + 1; /* bitwise ops of floats, and the average of bools */
    CHECK_EQ(count_pieces(table, "skipped: there is no"), impossible);
    CHECK_EQ(count_pieces(table, "verified"), 14 * 8 - impossible);
}

TEST(each_way_to_time_is_verified) {
    const char *table = run_command(0, "muster bench -n 3 all -s 12,100K --heap --in-place --alone "
                                       "--batches 1 --iterations 2");
    CHECK_EQ(count_pieces(table, "verified"), 15 * 2);
    CHECK_TEXT(table, "shared heap", "rewritten", "in place", "timed alone");
    CHECK_TEXT(run_command(0, "muster bench -n 2 -s 100K --in-place --read --time-ms 2"),
               "reading the result", "verified");
}

TEST(a_time_limit_picks_the_counts) {
    CHECK_TEXT(run_command(0, "muster bench -n 2 ping-pong -s 0,1K --time-ms 5 --rewrite"),
               "rewritten", "0 B", "1 KiB", "verified");
}

TEST(gpu_buffers_are_verified_and_host_time_is_shown) {
    const char *table =
        run_command(0, "muster bench -n 2 all --device cuda -s 4K --style all" ONCE);
    CHECK_EQ(count_pieces(table, "verified"), 15 * 2);
    CHECK_TEXT(table, "on the GPU", "host us");
}

TEST(a_missing_gpu_is_an_error) {
    CHECK_TEXT(run_command(1, "STAND_IN_DEVICES=0 muster bench --device cuda"), "CUDA");
}

TEST(one_rank_alone_runs_collectives_but_no_transfer) {
    CHECK_TEXT(run_command(0, "muster bench -s 8" ONCE), "1 rank", "verified");
    CHECK_TEXT(run_command(1, "muster bench stream -s 8"), "stream needs rank 1");
}

TEST(bad_arguments_are_named) {
    static const char *const cases[][2] = {
        {"muster bench allreduce", "no operation 'allreduce'; choose from ping_pong, "},
        {"muster bench -d f32,,f16", "no dtype ''"},
        {"muster bench --op mean", "no op 'mean'; choose from sum, "},
        {"muster bench -s 8,64MB", "bad size '64MB'"},
        {"muster bench -s $(printf %080d 1)", "longer than 63"},
        {"muster bench --sizes", "--sizes needs a value"},
        {"muster bench --fast", "no option '--fast'"},
        {"muster bench -n 0", "-n takes a number from 1"},
        {"muster bench --batches 1001", "from 1 to 1000"},
        {"muster bench --device tpu", "not 'tpu'"},
        {"muster bench --device cuda --rewrite", "needs --device cpu"},
        {"muster bench --device cuda --heap", "--heap is about host memory"},
        {"muster bench --share-gpu", "needs --device cuda and -n"},
        {"muster bench -- -n", "after --"},
        {"muster bench \"$(printf 'a\\033b')\"", "a\\u001bb"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++)
        CHECK_TEXT(run_command(2, cases[i][0]), cases[i][1], "--help");
    CHECK_TEXT(run_command(0, "muster bench --help"), "usage:", "all_to_all_v", "--json");
}
