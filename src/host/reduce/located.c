/* Minimum and maximum of values that carry a location. The winner's element is copied whole. */
#include "host/reduce/float_mode.h"
#include "host/reduce/kernels.h"

#include <math.h>

/* Below 0 if the first wins. A NaN wins either way, as in the other reductions. */
static inline int compare_floats(double a, double b, bool wants_max) {
    if (isnan(a) || isnan(b))
        return !isnan(a) - !isnan(b);
    return wants_max ? (a < b) - (a > b) : (a > b) - (a < b);
}

static inline int compare_integers(int64_t a, int64_t b, bool wants_max) {
    return wants_max ? (a < b) - (a > b) : (a > b) - (a < b);
}

/* Partials need no alignment, hence the copies. */
#define REDUCER(name, pair, compare, wants_max)                                                   \
    static void name(const mu_reduction *reduction) {                                             \
        uint64_t mode = mu_float_mode_enter();                                                    \
        for (size_t at = 0; at < reduction->count * sizeof(pair); at += sizeof(pair)) {           \
            const char *winner = (const char *)reduction->sources[0] + at;                        \
            for (int source = 1; source < reduction->source_count; source++) {                    \
                const char *rival = (const char *)reduction->sources[source] + at;                \
                pair ours, theirs;                                                                \
                memcpy(&ours, winner, sizeof ours);                                               \
                memcpy(&theirs, rival, sizeof theirs);                                            \
                int order = compare(theirs.value, ours.value, wants_max);                         \
                if (order < 0 || (order == 0 && theirs.location < ours.location))                 \
                    winner = rival;                                                               \
            }                                                                                     \
            memmove((char *)reduction->out + at, winner, sizeof(pair));                           \
            if (reduction->copy)                                                                  \
                memmove((char *)reduction->copy + at, (char *)reduction->out + at, sizeof(pair)); \
        }                                                                                         \
        mu_float_mode_leave(mode);                                                                \
    }

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
REDUCER(min_i32, muster_i32_loc, compare_integers, false)
REDUCER(max_i32, muster_i32_loc, compare_integers, true)
REDUCER(min_i64, muster_i64_loc, compare_integers, false)
REDUCER(max_i64, muster_i64_loc, compare_integers, true)
REDUCER(min_f32, muster_f32_loc, compare_floats, false)
REDUCER(max_f32, muster_f32_loc, compare_floats, true)
REDUCER(min_f64, muster_f64_loc, compare_floats, false)
REDUCER(max_f64, muster_f64_loc, compare_floats, true)
/* NOLINTEND(bugprone-macro-parentheses) */

mu_reducer *mu_located_reducer(muster_dtype dtype, muster_op op) {
    static mu_reducer *const reducers[][2] = {
        {min_i32, max_i32}, {min_i64, max_i64}, {min_f32, max_f32}, {min_f64, max_f64}};
    if (op != MUSTER_MIN && op != MUSTER_MAX)
        return NULL;
    return reducers[dtype - MUSTER_I32_LOC][op == MUSTER_MAX];
}

size_t mu_located_find_nan(const void *data, size_t count, muster_dtype dtype) {
    size_t i = 0;
    while (i < count &&
           !(dtype == MUSTER_F32_LOC && isnan(((const muster_f32_loc *)data)[i].value)) &&
           !(dtype == MUSTER_F64_LOC && isnan(((const muster_f64_loc *)data)[i].value)))
        i++;
    return i;
}
