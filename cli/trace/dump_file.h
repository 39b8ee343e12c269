/* One rank's dump of one group. */
#ifndef CLI_TRACE_DUMP_FILE_H
#define CLI_TRACE_DUMP_FILE_H

#include "trace/json.h"

enum { DUMP_VERSION = 1, DUMP_MOST_MIB = 64, DUMP_MOST_LANES = 4096 };

typedef struct dump_header {
    char group[512];
    char description[512]; /* the group's name if it has none */
    char group_id[17];
    char host[512];
    char error[3072];
    int64_t rank;
    int64_t job_rank;
    int64_t world_size;
    int64_t pid;
    int64_t origin_ns; /* since 1970; operations' times count from here */
    int64_t dumped_ns;
} dump_header;

typedef struct dump_operation {
    json event;
    char name[128];
    char state[16];
    json arguments;
    int64_t lane; /* from 1 */
    double start_us;
    double duration_us;
} dump_operation;

typedef struct dump_file {
    dump_header header;
    char *text;
    json events;
    json job_ranks; /* absent if the group is the whole job */
} dump_file;

/* Reads and checks all of it. On failure it says why on stderr, and there is nothing to close. */
bool dump_open(const char *path, dump_file *dump);
/* `operation` starts as zero. Returns false after the last. */
bool dump_next_operation(const dump_file *dump, dump_operation *operation);
void dump_close(dump_file *dump);

/* Prints "muster trace: PATH: ..." on stderr, and returns false. */
bool trace_complain(const char *path, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
