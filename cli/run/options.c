#include "run/options.h"

#include "commands.h"
#include "common/text.h"

#include <getopt.h>
#include <string.h>
#include <strings.h>

enum { MOST_NODES = 65536, MOST_RESTARTS = 1000000, LONGEST_GRACE = 86400 };
enum {
    LABEL = 256,
    BIND,
    SHARE_GPU,
    TORCH,
    KEEP_GOING,
    RESTARTS,
    SPARES,
    GRACE,
    NODES,
    NODE_RANK,
    RENDEZVOUS
};

static const char usage[] =
    "usage: muster run -n N [OPTIONS] [--] PROGRAM [ARGUMENTS]\n"
    "\n"
    "Starts N ranks with torchrun's variables set, and hosts their store. When a rank fails, it\n"
    "stops the others and exits with that rank's status. No process outlives it.\n"
    "\n"
    "  -n, --nproc-per-node N  ranks on this machine\n"
    "  --label                 begin each line of output with [rank N]\n"
    "  --bind                  give each rank its own share of the cores\n"
    "  --share-gpu             let NCCL, where it is used, run several ranks on one GPU\n"
    "  --torch                 put muster in the place of PyTorch's nccl and gloo backends\n"
    "  --keep-going            let the other ranks run on when one fails\n"
    "  --restarts N            the same, and replace up to N failed ranks; a replacement has\n"
    "                          MUSTER_RESTART_COUNT above 0 and should call muster_group_join\n"
    "  --spares N              as --keep-going, and start N replacements at once, which wait in\n"
    "                          muster_group_join until they are needed\n"
    "  --grace SECONDS         time between asking ranks to stop and killing them (10)\n"
    "  --nnodes N              machines in the job; run this command on each\n"
    "  --node-rank N           which of them this is, from 0\n"
    "  --rendezvous HOST:PORT  where machine 0 hosts the store (one machine: a free loopback "
    "port)\n";

static const struct option long_options[] = {
    {"help", no_argument, NULL, 'h'},
    {"nproc-per-node", required_argument, NULL, 'n'},
    {"label", no_argument, NULL, LABEL},
    {"bind", no_argument, NULL, BIND},
    {"share-gpu", no_argument, NULL, SHARE_GPU},
    {"torch", no_argument, NULL, TORCH},
    {"keep-going", no_argument, NULL, KEEP_GOING},
    {"restarts", required_argument, NULL, RESTARTS},
    {"spares", required_argument, NULL, SPARES},
    {"grace", required_argument, NULL, GRACE},
    {"nnodes", required_argument, NULL, NODES},
    {"node-rank", required_argument, NULL, NODE_RANK},
    {"rendezvous", required_argument, NULL, RENDEZVOUS},
    {0},
};

/* `culprit` may be NULL. */
static int refuse(const char *complaint, const char *culprit) {
    fprintf(stderr, "muster run: %s", complaint);
    if (culprit)
        cli_print_quoted(stderr, culprit);
    fputs("\n`muster run --help` lists the options.\n", stderr);
    return CLI_EXIT_USAGE;
}

static int take_number(const char *option, int lowest, int highest, int *number) {
    int64_t parsed = 0;
    char complaint[96];
    if (cli_parse_integer(optarg, lowest, highest, &parsed)) {
        *number = (int)parsed;
        return RUN_GO_ON;
    }
    snprintf(complaint, sizeof complaint, "%s takes a whole number from %d to %d, not ", option,
             lowest, highest);
    return refuse(complaint, optarg);
}

static int take_flag(bool *flag) {
    *flag = true;
    return RUN_GO_ON;
}

static int take_rendezvous(run_options *options) {
    const char *address = optarg + strspn(optarg, " \t");
    if (strncasecmp(address, "tcp://", strlen("tcp://")) == 0)
        address += strlen("tcp://");
    if (!strchr(address, ':') || strstr(address, "://"))
        return refuse("--rendezvous takes HOST:PORT, not ", optarg);
    options->rendezvous = address;
    return RUN_GO_ON;
}

static int take_option(int option, const char *word, run_options *options) {
    switch (option) {
    case 'h':
        fputs(usage, stdout);
        return 0;
    case 'n':
        return take_number("-n", 1, RUN_MOST_RANKS, &options->ranks);
    case LABEL:
        return take_flag(&options->label);
    case BIND:
        return take_flag(&options->bind);
    case SHARE_GPU:
        return take_flag(&options->share_gpu);
    case TORCH:
        return take_flag(&options->torch);
    case KEEP_GOING:
        return take_flag(&options->keep_going);
    case RESTARTS:
        return take_number("--restarts", 0, MOST_RESTARTS, &options->restarts);
    case SPARES:
        return take_number("--spares", 0, RUN_MOST_RANKS - 1, &options->spares);
    case GRACE:
        return take_number("--grace", 0, LONGEST_GRACE, &options->grace_seconds);
    case NODES:
        return take_number("--nnodes", 1, MOST_NODES, &options->nodes);
    case NODE_RANK:
        return take_number("--node-rank", 0, MOST_NODES - 1, &options->node_rank);
    case RENDEZVOUS:
        return take_rendezvous(options);
    case ':':
        return refuse("a value must follow ", word);
    default:
        return refuse("there is no option ", word);
    }
}

static int check_together(run_options *options) {
    if (options->ranks == 0)
        return refuse("-n must say how many ranks to start", NULL);
    if (run_count_processes(options) > RUN_MOST_RANKS)
        return refuse("-n and --spares come to more than 4096 processes", NULL);
    if (!*options->program)
        return refuse("no program was given", NULL);
    if (options->nodes > 1 && (!options->rendezvous || options->node_rank < 0))
        return refuse("--nnodes needs --node-rank and --rendezvous", NULL);
    if (options->node_rank >= options->nodes)
        return refuse("--node-rank must be below --nnodes", NULL);
    if (options->node_rank < 0)
        options->node_rank = 0;
    if (!options->rendezvous)
        options->rendezvous = "127.0.0.1:0";
    options->keep_going |= options->restarts > 0 || options->spares > 0;
    return RUN_GO_ON;
}

int run_parse_options(int argc, char **argv, run_options *options) {
    *options = (run_options){.nodes = 1, .node_rank = -1, .grace_seconds = 10};
    optind = 0; /* another command may have parsed its own arguments */
    for (;;) {
        const char *word = argv[optind > 0 ? optind : 1];
        int option = getopt_long(argc, argv, "+:hn:", long_options, NULL);
        if (option < 0)
            break;
        int status = take_option(option, word, options);
        if (status != RUN_GO_ON)
            return status;
    }
    options->program = argv + optind;
    return check_together(options);
}
