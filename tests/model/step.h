/* What the parts of the model share: one rank's view of a sequence, and of a step in it. */
#ifndef TESTS_MODEL_STEP_H
#define TESTS_MODEL_STEP_H

#include "base/compiler.h"
#include "model/model.h"
#include "model/values.h"
#include "support/test.h"

enum { MOST_PARTS = 12, MOST_BUFFERS = 2 * MOST_PARTS };

/* Data in the target's memory, between guard bytes. */
typedef struct buffer {
    char *allocation;
    size_t allocated;
    size_t offset; /* of the data */
    char *before;  /* all of the allocation, as it is uploaded */
    char *after;   /* and as it should be once the step is done */
} buffer;

typedef struct step {
    char title[512];
    buffer buffers[MOST_BUFFERS];
    int buffer_count;
    muster_work *works[MOST_PARTS];
    int work_count;
    struct {
        int reported;
        int expected;
    } senders[MOST_PARTS];
    int sender_count;
    bool may_be_refused;
    bool refused;
} step;

typedef struct sequence {
    const model_target *target;
    muster_group *group;
    int rank;
    int size;
    uint64_t shared; /* a generator that is drawn from alike on all ranks */
    uint64_t own;    /* one for what ranks may do differently */
    int steps_taken;
    char label[128];
    step *current;
} sequence;

/* From 0 up to, but without, `limit`. */
size_t draw(uint64_t *generator, size_t limit);
/* Elements in one of `blocks` blocks that share a buffer. */
size_t draw_count(sequence *run, muster_dtype dtype, int blocks);
/* Fills in the defaults. */
model_target target_completed(const model_target *target);

/* Data repeats with a prime period, so the model's work does not grow with the length, yet a chunk
 * in the wrong place shows. */
enum { PERIOD = 509 };
typedef struct pattern {
    uint64_t storage[PERIOD];
} pattern;

/* Writes the elements from `first` on of the endlessly repeated pattern. */
void pattern_copy(void *to, const pattern *from, size_t first, size_t count, muster_dtype dtype);

void step_describe(step *current, const char *format, ...) MU_PRINTF(2, 3);
_Noreturn void step_fail(const step *current, const char *format, ...) MU_PRINTF(2, 3);
/* Holds junk that must not change, until the caller edits `before` and `after`. */
buffer *step_add_buffer(sequence *run, size_t count, muster_dtype dtype);
void step_upload(sequence *run);
/* Options for a call that blocks or, if `with_handle`, leaves a handle in the step. */
muster_call step_call(sequence *run, bool with_handle);
void step_posted(sequence *run, muster_status status);
/* Waits for the step's handles, in one of several ways, and checks its buffers. */
void step_finish(sequence *run, step *posted);
void step_free(const model_target *target, step *finished);

/* These post the current step. */
void post_collective(sequence *run);
void post_coalesced(sequence *run);
void post_transfers(sequence *run);

static inline char *buffer_data(const buffer *b) {
    return b->allocation + b->offset;
}

#endif
