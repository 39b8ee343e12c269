#include "bench/options.h"

#include "common/text.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LONGEST_ITEM = 63, MOST_RANKS = 4096, DEFAULT_TIME_MS = 150, DEFAULT_TIMEOUT_MS = 60000 };

/* The names that a list may hold; NULL past the last. */
typedef const char *name_list(const bench_library *library, int index);

typedef struct parser {
    bench_options *options;
    const bench_library *library;
} parser;

static bool refuse(const parser *p, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Adds to the error, and returns false. */
static bool refuse(const parser *p, const char *format, ...) {
    char *error = p->options->error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error + strlen(error), sizeof p->options->error - strlen(error), format, arguments);
    va_end(arguments);
    return false;
}

static const char *operation_names(const bench_library *library, int index) {
    (void)library;
    return index < BENCH_OPERATION_COUNT ? bench_operations[index].name : NULL;
}

static const char *dtype_names(const bench_library *library, int index) {
    (void)library;
    return index <= MUSTER_BOOL ? muster_dtype_name((muster_dtype)index) : NULL;
}

static const char *op_names(const bench_library *library, int index) {
    (void)library;
    return muster_op_name((muster_op)index);
}

static const char *style_names(const bench_library *library, int index) {
    return library->styles[index];
}

static void choose(bench_choices *choices, int index) {
    for (int i = 0; i < choices->count; i++) {
        if (choices->items[i] == index)
            return;
    }
    choices->items[choices->count++] = index;
}

/* Copies the text up to the next comma, and moves `*rest` past it; to NULL after the last. */
static bool take_item(const parser *p, const char **rest, char item[LONGEST_ITEM + 1]) {
    size_t length = strcspn(*rest, ",");
    snprintf(item, LONGEST_ITEM + 1, "%.*s", (int)length, *rest);
    *rest = (*rest)[length] ? *rest + length + 1 : NULL;
    return length <= LONGEST_ITEM ||
           refuse(p, "'%s...' is longer than %d characters", item, LONGEST_ITEM);
}

static bool choose_named(const parser *p, const char *noun, name_list *names, const char *item,
                         bench_choices *choices) {
    bool found = false;
    for (int i = 0; names(p->library, i); i++) {
        if (!strcmp(item, "all") || bench_is_spelling(item, names(p->library, i))) {
            choose(choices, i);
            found = true;
        }
    }
    if (found)
        return true;
    refuse(p, "there is no %s '%s'; choose from ", noun, item);
    for (int i = 0; names(p->library, i); i++)
        refuse(p, "%s, ", names(p->library, i));
    return refuse(p, "all");
}

static bool read_names(const parser *p, const char *noun, name_list *names, const char *list,
                       bench_choices *choices) {
    char item[LONGEST_ITEM + 1];
    while (list) {
        if (!take_item(p, &list, item) || !choose_named(p, noun, names, item, choices))
            return false;
    }
    return true;
}

static bool read_sizes(const parser *p, const char *list) {
    char item[LONGEST_ITEM + 1];
    while (list) {
        if (!take_item(p, &list, item))
            return false;
        const char *problem = bench_sizes_add(&p->options->sizes, item);
        if (problem)
            return refuse(p, "bad size '%s': %s", item, problem);
    }
    return true;
}

static bool read_number(const parser *p, const char *option, int highest, int *value) {
    int64_t number = 0;
    if (!cli_parse_integer(optarg, 1, highest, &number))
        return refuse(p, "%s takes a number from 1 to %d, not '%.40s'", option, highest, optarg);
    *value = (int)number;
    return true;
}

static bool read_seconds(const parser *p) {
    int ms = 0;
    bool valid = read_number(p, "--time-ms", 3600000, &ms);
    p->options->method.seconds = ms / 1e3;
    return valid;
}

static const struct option long_options[] = {
    {"sizes", required_argument, NULL, 's'},
    {"dtype", required_argument, NULL, 'd'},
    {"op", required_argument, NULL, 'o'},
    {"style", required_argument, NULL, 'S'},
    {"device", required_argument, NULL, 'D'},
    {"peer", required_argument, NULL, 'P'},
    {"time-ms", required_argument, NULL, 'T'},
    {"batches", required_argument, NULL, 'B'},
    {"iterations", required_argument, NULL, 'I'},
    {"timeout-ms", required_argument, NULL, 'O'},
    {"rewrite", no_argument, NULL, 'R'},
    {"in-place", no_argument, NULL, 'i'},
    {"read", no_argument, NULL, 'r'},
    {"alone", no_argument, NULL, 'A'},
    {"heap", no_argument, NULL, 'H'},
    {"share-gpu", no_argument, NULL, 'G'},
    {"json", no_argument, NULL, 'J'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static bool read_value(const parser *p, int key) {
    bench_options *options = p->options;
    switch (key) {
    case 's':
        return read_sizes(p, optarg);
    case 'd':
        return read_names(p, "dtype", dtype_names, optarg, &options->dtypes);
    case 'o':
        return read_names(p, "op", op_names, optarg, &options->ops);
    case 'S':
        return read_names(p, "style", style_names, optarg, &options->styles);
    case 'n':
        return read_number(p, "-n", MOST_RANKS, &options->ranks);
    case 'P':
        return read_number(p, "--peer", 1 << 30, &options->peer);
    case 'T':
        return read_seconds(p);
    case 'B':
        return read_number(p, "--batches", BENCH_MOST_BATCHES, &options->method.batches);
    case 'I':
        return read_number(p, "--iterations", 1 << 30, &options->method.iterations);
    case 'O':
        return read_number(p, "--timeout-ms", 1 << 30, &options->timeout_ms);
    case 'D':
        options->device = optarg;
        return true;
    default:
        return read_names(p, "operation", operation_names, optarg, &options->operations);
    }
}

static bool read_option(const parser *p, int key, const char *word) {
    bench_options *options = p->options;
    bool *flag = key == 'R'   ? &options->method.rewrite
                 : key == 'i' ? &options->in_place
                 : key == 'r' ? &options->method.read
                 : key == 'A' ? &options->method.alone
                 : key == 'H' ? &options->heap
                 : key == 'G' ? &options->share_gpu
                 : key == 'J' ? &options->json
                 : key == 'h' ? &options->help
                              : NULL;
    if (flag) {
        *flag = true;
        return true;
    }
    if (key == ':')
        return refuse(p, "%.40s needs a value", word);
    return key == '?' ? refuse(p, "there is no option '%.40s'", word) : read_value(p, key);
}

/* One of the given options that only the CPU has, or NULL. */
static const char *cpu_option(const bench_options *options) {
    return options->heap             ? "--heap"
           : options->in_place       ? "--in-place"
           : options->method.rewrite ? "--rewrite"
           : options->method.read    ? "--read"
           : options->method.alone   ? "--alone"
                                     : NULL;
}

static bool check_together(const parser *p) {
    const bench_options *options = p->options;
    bool on_gpu = bench_is_gpu(options->device);
    if (!on_gpu && strcmp(options->device, "cpu") != 0)
        return refuse(p, "--device takes cpu, cuda or cuda:N, not '%.40s'", options->device);
    if (on_gpu && cpu_option(options))
        return refuse(p, "%s is about host memory, so it needs --device cpu", cpu_option(options));
    if (options->heap && !p->library->allocate)
        return refuse(p, "--heap: %s has no shared heap", p->library->name);
    if (options->share_gpu && (!on_gpu || !options->ranks))
        return refuse(p, "--share-gpu needs --device cuda and -n");
    return true;
}

static void choose_default(bench_choices *choices, int index) {
    if (!choices->count)
        choose(choices, index);
}

bool bench_parse_options(bench_options *options, const bench_library *library, int argc,
                         char **argv) {
    parser p = {options, library};
    *options = (bench_options){.device = "cpu", .timeout_ms = DEFAULT_TIMEOUT_MS, .peer = 1};
    options->method.seconds = DEFAULT_TIME_MS / 1e3;
    optind = 0;
    /* The leading hyphen keeps the arguments in place, to be passed on to the ranks. */
    for (int word = 1, key; (key = getopt_long(argc, argv, "-:n:s:d:o:h", long_options, NULL)) >= 0;
         word = optind) {
        if (!read_option(&p, key, argv[word]))
            return false;
    }
    if (optind < argc)
        return refuse(&p, "there is no use for '%.40s' after --", argv[optind]);
    choose_default(&options->operations,
                   (int)(bench_find_operation("all_reduce") - bench_operations));
    choose_default(&options->dtypes, MUSTER_F32);
    choose_default(&options->ops, MUSTER_SUM);
    choose_default(&options->styles, 0);
    if (!options->sizes.count)
        bench_sizes_add(&options->sizes, "8:64M:8");
    options->method.rewrite |= options->in_place;
    return check_together(&p);
}

void bench_print_help(const bench_library *library, const char *program) {
    printf("usage: %s [OPERATION[,...]] [OPTIONS]\n\n"
           "Times transfers and collectives, and verifies their data. Run it under a launcher,\n"
           "or alone with -n. Any list of names may be `all`.\n\n"
           "Operations (default all_reduce):",
           program);
    for (int i = 0; i < BENCH_OPERATION_COUNT; i++)
        printf("%s%s", i % 8 ? " " : "\n  ", bench_operations[i].name);
    printf("\n\n"
           "  -n N              start N ranks on this machine, bound to cores\n"
           "  -s, --sizes LIST  bytes of the larger buffer: 4096, 64K, 64MiB, or a range\n"
           "                    FIRST:LAST[:FACTOR] (default 8:64M:8)\n"
           "  -d, --dtype LIST  element types (default f32)\n"
           "  -o, --op LIST     reductions (default sum)\n"
           "  --device DEVICE   cpu (default), cuda or cuda:N\n"
           "  --share-gpu       with -n: let ranks share a GPU\n"
           "  --style LIST      how calls are made: %s (default)%s%s%s%s\n"
           "  --peer RANK       rank 0's partner in ping_pong and stream (default 1)\n"
           "  --rewrite         dirty the input before each call; the time includes that\n"
           "  --in-place        the same, and all_reduce overwrites its input\n"
           "  --read            read the output after each call; the time includes that\n"
           "  --alone           time each call by itself, after the rewrite and a barrier\n"
           "  --heap            take buffers from the library's shared heap\n"
           "  --time-ms MS      time to spend on each row (default %d)\n"
           "  --batches N       timed batches in each row (default: 3 to 15, to fit the time)\n"
           "  --iterations N    calls in each batch (default: to fit the time)\n"
           "  --timeout-ms MS   deadline of each call (default %d)\n"
           "  --json            print JSON instead of a table\n",
           library->styles[0], library->styles[1] ? " or " : "",
           library->styles[1] ? library->styles[1] : "", library->styles[2] ? " or " : "",
           library->styles[2] ? library->styles[2] : "", DEFAULT_TIME_MS, DEFAULT_TIMEOUT_MS);
}
