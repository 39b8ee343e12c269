/* Which pairs of ranks are timed, and which of their links count as slow. No I/O. */
#ifndef CLI_CHECK_LINKS_H
#define CLI_CHECK_LINKS_H

#include <stdbool.h>
#include <stddef.h>

enum { CHECK_SLOW_FACTOR = 3, CHECK_MOST_RANKS_FOR_ALL_PAIRS = 32 };

/* One direction of a pair. It travels between ranks as bytes. */
typedef struct check_link {
    int from;
    int to;
    bool is_local;     /* within a machine */
    char transport[7]; /* links are alike if they agree in these two */
    double bytes_per_second;
    /* Set by check_judge_links. */
    double usual; /* the median of its like */
    bool is_slow;
} check_link;

/* In each round a rank has at most one partner. Beyond CHECK_MOST_RANKS_FOR_ALL_PAIRS ranks, unless
 * `all_pairs`, that is each of its nearest 15 and then 16 that are spread over the job. */
int check_count_rounds(int ranks, bool all_pairs);
/* -1 if the rank sits this round out. */
int check_partner(int rank, int round, int ranks, bool all_pairs);

bool check_links_are_alike(const check_link *a, const check_link *b);
/* Sorts the links by kind, and each kind from the slowest up. Returns how many are slow. */
size_t check_judge_links(check_link *links, size_t count);
/* The one rank that all of several slow links have at an end, or -1. */
int check_common_rank(const check_link *links, size_t count);

#endif
