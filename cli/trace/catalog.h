/* The dumps that were found. Only their headers are kept, so memory grows little with a job's size.
 */
#ifndef CLI_TRACE_CATALOG_H
#define CLI_TRACE_CATALOG_H

#include "trace/dump_file.h"

enum { CATALOG_MOST_DUMPS = 100000, CATALOG_DEEPEST_FOLDER = 8 };

typedef struct catalog_entry {
    char *path;
    dump_header header;
    char position[128]; /* the oldest operation that is not done, else the last; may be empty */
    char state[16];
} catalog_entry;

typedef struct catalog {
    catalog_entry *entries;
    size_t count;
    size_t capacity;
    bool incomplete; /* something could not be read, and stderr says what */
} catalog;

/* A file, or a folder that is searched for files called rank_N.json. */
void catalog_add(catalog *found, const char *path);
/* Larger groups first, then by group and rank. Of a rank's dumps of a group the latest stays. */
void catalog_sort(catalog *found);
void catalog_free(catalog *found);

bool catalog_same_group(const catalog_entry *a, const catalog_entry *b);

#endif
