#include "check/links.h"

#include <stdlib.h>
#include <string.h>

enum { NEAR = CHECK_MOST_RANKS_FOR_ALL_PAIRS / 2 };

static int power_of_two_from(int ranks) {
    int power = 1;
    while (power < ranks)
        power *= 2;
    return power;
}

int check_count_rounds(int ranks, bool all_pairs) {
    bool samples = !all_pairs && ranks > CHECK_MOST_RANKS_FOR_ALL_PAIRS;
    return (samples ? CHECK_MOST_RANKS_FOR_ALL_PAIRS : power_of_two_from(ranks)) - 1;
}

/* The stride is odd, so the far partners have all places on their machines. */
int check_partner(int rank, int round, int ranks, bool all_pairs) {
    int bits = round + 1;
    if (!all_pairs && bits > NEAR)
        bits = NEAR + (bits - NEAR) * (power_of_two_from(ranks) / NEAR - 1);
    return (rank ^ bits) < ranks ? rank ^ bits : -1;
}

static int compare_kinds(const check_link *a, const check_link *b) {
    int order = b->is_local - a->is_local;
    return order ? order : strncmp(a->transport, b->transport, sizeof a->transport);
}

bool check_links_are_alike(const check_link *a, const check_link *b) {
    return compare_kinds(a, b) == 0;
}

static int compare_links(const void *first, const void *second) {
    const check_link *a = first;
    const check_link *b = second;
    int order = compare_kinds(a, b);
    return order ? order
                 : (a->bytes_per_second > b->bytes_per_second) -
                       (a->bytes_per_second < b->bytes_per_second);
}

size_t check_judge_links(check_link *links, size_t count) {
    size_t slow = 0;
    qsort(links, count, sizeof *links, compare_links);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && check_links_are_alike(&links[first], &links[end]))
            end++;
        /* The upper of two medians, so that of a lone pair's directions the faster counts. */
        double usual = links[first + (end - first) / 2].bytes_per_second;
        for (check_link *link = links + first; link < links + end; link++) {
            link->usual = usual;
            link->is_slow = link->bytes_per_second * CHECK_SLOW_FACTOR < usual;
            slow += link->is_slow;
        }
    }
    return slow;
}

int check_common_rank(const check_link *links, size_t count) {
    int ends[2] = {-1, -1};
    bool has_seen_one = false;
    for (const check_link *link = links; link < links + count; link++) {
        if (!link->is_slow)
            continue;
        if (!has_seen_one) {
            ends[0] = link->from;
            ends[1] = link->to;
        }
        has_seen_one = true;
        for (int i = 0; i < 2; i++)
            ends[i] = ends[i] == link->from || ends[i] == link->to ? ends[i] : -1;
    }
    return ends[0] < 0 ? ends[1] : ends[1] < 0 ? ends[0] : -1;
}
