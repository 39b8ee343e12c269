/* The examples, run as their comments say. Those that train compare their own loss with that of one
 * process, and fail if it differs. */
#include "observing/programs.h"

#include <stdlib.h>
#include <string.h>

static const char hello[] = BUILD_DIR "/bin/example_hello";
static const char pipeline[] = BUILD_DIR "/bin/example_pipeline";
static const char data_parallel[] = BUILD_DIR "/bin/example_data_parallel";
static const char elastic[] = BUILD_DIR "/bin/example_elastic";

static void check_it_learned(const char *output) {
    static const char label[] = "final loss ";
    CHECK_TEXT(output, label, ": equal");
    double loss = strtod(strstr(output, label) + strlen(label), NULL);
    CHECK(loss > 0 && loss < 0.05);
}

TEST(hello_adds_up_the_ranks) {
    CHECK_EQ(
        occurrences(MUSTER(0, "run", "-n", "4", "--", hello), " of 4: the ranks add up to 6\n"), 4);
    CHECK_TEXT(expect_exit(0, WORDS(hello)), "rank 0 of 1");
}

static const char *run_demo(const char *gpus) {
    setenv("LD_LIBRARY_PATH", BUILD_DIR "/stand-ins", 1);
    unsetenv("MUSTER_NCCL_LIBRARY");
    setenv("STAND_IN_DEVICES", gpus, 1);
    const char *output = expect_exit(0, WORDS(DEMO, BUILD_DIR));
    check_it_learned(output);
    return output;
}

TEST(the_demo_says_why_it_skips_a_missing_gpu) {
    const char *output = run_demo("0");
    CHECK_TEXT(output, "Skipping the GPU", "CUDA");
    CHECK_EQ(occurrences(output, ": equal\n"), 1);
}

TEST(the_demo_shares_a_lone_gpu) {
    const char *output = run_demo("1");
    CHECK_TEXT(output, "share one GPU");
    CHECK_EQ(occurrences(output, ": equal\n"), 2);
}

TEST(the_demo_gives_each_stage_a_gpu_if_it_can) {
    const char *output = run_demo("3");
    CHECK_TEXT(output, "a GPU each");
    CHECK_EQ(occurrences(output, ": equal\n"), 2);
}

TEST(a_pipeline_may_have_more_stages_than_layers) {
    check_it_learned(MUSTER(0, "run", "-n", "7", "--", pipeline));
}

TEST(data_parallel_training_equals_one_process) {
    check_it_learned(MUSTER(0, "run", "-n", "3", "--", data_parallel));
}

TEST(training_goes_on_without_rank_0) {
    const char *output = MUSTER(0, "run", "-n", "4", "--keep-going", "--", elastic);
    CHECK_TEXT(output, "rank 0 (host", "died", "shrank to 3 ranks", "step 199 on 3 ranks");
    check_it_learned(output);
}

TEST(training_takes_in_a_replacement) {
    const char *output = MUSTER(0, "run", "-n", "4", "--restarts", "1", "--", elastic, "--grow");
    CHECK_TEXT(output, "step 120 on 3 ranks", "grew to 4 ranks", "step 199 on 4 ranks");
    check_it_learned(output);
}
