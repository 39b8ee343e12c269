#include "commands.h"

#include "bench/launch.h"
#include "bench/sizes.h"
#include "check/check.h"
#include "common/text.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT_MS = 60000, DEFAULT_BYTES = 16 << 20, MOST_RANKS = 4096 };
enum { SIZE = 256, TIMEOUT, DEVICE, SHARE_GPU, ALL_PAIRS, JSON };

static const char usage[] =
    "usage: muster check [OPTIONS]\n\n"
    "Lists the libraries and devices; tries and times all links, many groups, a CUDA graph and an\n"
    "abort; and says how to cure what is wrong. Run it under a launcher, or alone with -n.\n"
    "Exits with 1 if there is a problem, but not for a warning.\n\n"
    "  -n N             start N ranks on this machine\n"
    "  --device DEVICE  cpu: leave GPUs out; cuda or cuda:N: insist on them\n"
    "                   (default: test them if every rank has one)\n"
    "  --share-gpu      with -n: let ranks share a GPU\n"
    "  --size SIZE      where bandwidth is measured (default 16M)\n"
    "  --timeout-ms MS  deadline of each step (default 60000)\n"
    "  --all-pairs      try every link, even among more than 32 ranks\n"
    "  --json           print the result as JSON\n";

static bool refuse(const char *complaint, const char *word) {
    fprintf(stderr, "muster check: %s ", complaint);
    cli_print_quoted(stderr, word);
    fputs("\n`muster check --help` lists the options.\n", stderr);
    return false;
}

static bool read_option(check *c, int key, const char *word) {
    int64_t ranks = 0;
    bench_sizes sizes = {0};
    bool valid = false;
    switch (key) {
    case 'n':
        valid = cli_parse_integer(optarg, 1, MOST_RANKS, &ranks);
        c->own_ranks = (int)ranks;
        return valid || refuse("-n takes a number from 1 to 4096, not", optarg);
    case SIZE:
        valid = !bench_sizes_add(&sizes, optarg) && sizes.count == 1;
        c->bytes = sizes.bytes[0];
        return valid || refuse("--size takes one size, such as 64K or 16MiB, not", optarg);
    case TIMEOUT:
        return cli_parse_integer(optarg, 1, INT32_MAX, &c->timeout_ms) ||
               refuse("--timeout-ms takes a number above 0, not", optarg);
    case DEVICE:
        c->device = optarg;
        return !strcmp(optarg, "cpu") || bench_is_gpu(optarg) ||
               refuse("--device takes cpu, cuda or cuda:N, not", optarg);
    case SHARE_GPU:
        c->share_gpu = true;
        return true;
    case ALL_PAIRS:
        c->all_pairs = true;
        return true;
    case JSON:
        c->json = true;
        return true;
    default:
        return refuse(key == ':' ? "a value must follow" : "there is no option", word);
    }
}

static bool read_options(check *c, int argc, char **argv) {
    static const struct option options[] = {{"size", required_argument, NULL, SIZE},
                                            {"timeout-ms", required_argument, NULL, TIMEOUT},
                                            {"device", required_argument, NULL, DEVICE},
                                            {"share-gpu", no_argument, NULL, SHARE_GPU},
                                            {"all-pairs", no_argument, NULL, ALL_PAIRS},
                                            {"json", no_argument, NULL, JSON},
                                            {0}};
    for (int word = 1, key; (key = getopt_long(argc, argv, "+:n:", options, NULL)) >= 0;
         word = optind) {
        if (!read_option(c, key, argv[word]))
            return false;
    }
    if (optind < argc)
        return refuse("there is no option", argv[optind]);
    return c->own_ranks || !c->share_gpu || refuse("-n must go with", "--share-gpu");
}

static bench_status check_host(check *c) {
    double start = bench_now();
    bench_status formed = bench_muster.open(&c->host);
    double ms = (bench_now() - start) * 1e3;
    check_say(c, "muster", "%s", muster_version());
    check_take_inventory(c);
    BENCH_TRY(formed);
    check_say(c, "group", "%d rank%s, formed in %.1f ms%s", c->host.size,
              c->host.size == 1 ? "" : "s", ms,
              c->host.size == 1 ? "; use -n or a launcher to test transports" : "");
    BENCH_TRY(check_survey_machines(c));
    check_network(c);
    BENCH_TRY(check_pairs(c, &c->host));
    /* Ranks connect on first use, so only now do they know how. */
    check_list_transports(c);
    BENCH_TRY(check_host_speed(c));
    BENCH_TRY(check_many_groups(c, &c->host));
    BENCH_TRY(check_abort(c, &c->host));
    return check_exchange(c, &c->host);
}

static int run_checks(check *c) {
    c->host = (bench_job){.library = &bench_muster, .name = "check", .timeout_ms = c->timeout_ms};
    if (!check_begin_report(c)) {
        fputs("muster check: out of memory\n", stderr);
        return EXIT_FAILURE;
    }
    bench_status status = check_host(c);
    if (status == BENCH_OK)
        status = check_gpus(c);
    return check_end_report(c, status) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int cli_check(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) {
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        }
    }
    check c = {.timeout_ms = DEFAULT_TIMEOUT_MS, .bytes = DEFAULT_BYTES};
    if (!read_options(&c, argc, argv))
        return CLI_EXIT_USAGE;
    if (c.own_ranks && !bench_was_launched())
        return bench_launch(c.own_ranks, c.share_gpu, argc, argv);
    return run_checks(&c);
}
