/* The kinds of operation, and the part of a call on which ranks must agree. */
#ifndef MU_OP_SIGNATURE_H
#define MU_OP_SIGNATURE_H

#include "base/text.h"
#include "muster.h"

#include <string.h>

typedef enum mu_kind {
    MU_SEND,
    MU_RECV,
    MU_PEEK,
    MU_BARRIER,
    MU_BROADCAST,
    MU_ALL_REDUCE,
    MU_REDUCE,
    MU_REDUCE_SCATTER,
    MU_ALL_GATHER,
    MU_GATHER,
    MU_SCATTER,
    MU_ALL_TO_ALL,
    MU_SCAN,
    MU_EXCLUSIVE_SCAN,
    MU_SPLIT,
    MU_GROW,
    MU_ADMIT,
    MU_SUBGROUP,
    MU_BATCH,
    MU_COALESCE,
    MU_OPEN,
    MU_SUSPEND,
    MU_RESUME,
    MU_KIND_COUNT
} mu_kind;

/* What one side of an operation, input or output, holds. */
typedef struct mu_side {
    enum { MU_NO_BLOCK, MU_ONE_BLOCK, MU_BLOCK_PER_RANK } shape;
    bool root_only;
} mu_side;

typedef struct mu_kind_info {
    const char *name;
    bool collective;
    bool reduces;
    mu_side in;
    mu_side out;
} mu_kind_info;

#define MU_NONE \
    { MU_NO_BLOCK, false }
#define MU_ONE \
    { MU_ONE_BLOCK, false }
#define MU_EACH \
    { MU_BLOCK_PER_RANK, false }
#define MU_ONE_AT_ROOT \
    { MU_ONE_BLOCK, true }
#define MU_EACH_AT_ROOT \
    { MU_BLOCK_PER_RANK, true }

/* Here, so that code for one kind is compiled with its row. */
static const mu_kind_info mu_kinds[MU_KIND_COUNT] = {
    [MU_SEND] = {"send", false, false, MU_ONE, MU_NONE},
    [MU_RECV] = {"recv", false, false, MU_NONE, MU_ONE},
    [MU_PEEK] = {"peek", false, false, MU_NONE, MU_NONE},
    [MU_BARRIER] = {"barrier", true, false, MU_NONE, MU_NONE},
    [MU_BROADCAST] = {"broadcast", true, false, MU_ONE_AT_ROOT, MU_ONE},
    [MU_ALL_REDUCE] = {"all_reduce", true, true, MU_ONE, MU_ONE},
    [MU_REDUCE] = {"reduce", true, true, MU_ONE, MU_ONE_AT_ROOT},
    [MU_REDUCE_SCATTER] = {"reduce_scatter", true, true, MU_EACH, MU_ONE},
    [MU_ALL_GATHER] = {"all_gather", true, false, MU_ONE, MU_EACH},
    [MU_GATHER] = {"gather", true, false, MU_ONE, MU_EACH_AT_ROOT},
    [MU_SCATTER] = {"scatter", true, false, MU_EACH_AT_ROOT, MU_ONE},
    [MU_ALL_TO_ALL] = {"all_to_all", true, false, MU_EACH, MU_EACH},
    [MU_SCAN] = {"scan", true, true, MU_ONE, MU_ONE},
    [MU_EXCLUSIVE_SCAN] = {"exclusive_scan", true, true, MU_ONE, MU_ONE},
    [MU_SPLIT] = {"split", true, false, MU_NONE, MU_NONE},
    [MU_GROW] = {"grow", true, false, MU_NONE, MU_NONE},
    [MU_ADMIT] = {"admit", true, false, MU_NONE, MU_NONE},
    [MU_SUBGROUP] = {"subgroup", false, false, MU_NONE, MU_NONE},
    [MU_BATCH] = {"batch", false, false, MU_NONE, MU_NONE},
    [MU_COALESCE] = {"coalesce", false, false, MU_NONE, MU_NONE},
    [MU_OPEN] = {"open", false, false, MU_NONE, MU_NONE},
    [MU_SUSPEND] = {"suspend", true, false, MU_NONE, MU_NONE},
    [MU_RESUME] = {"resume", true, false, MU_NONE, MU_NONE},
};

#define MU_DTYPE_COUNT (MUSTER_F64_LOC + 1)
#define MU_OP_COUNT (MUSTER_BXOR + 1)

typedef struct mu_dtype_info {
    const char *name;
    uint8_t size;
    bool floating;
    uint8_t alignment;
} mu_dtype_info;

extern const mu_dtype_info mu_dtypes[MU_DTYPE_COUNT];

static inline bool mu_dtype_is_located(muster_dtype dtype) {
    return dtype >= MUSTER_I32_LOC;
}

enum {
    MU_ON_DEVICE = 1,
    MU_UNEVEN = 2,
    MU_REGISTERED_IN = 4,
    MU_REGISTERED_OUT = 8,
    MU_HAS_FACTOR = 16
};
#define MU_REGISTERED (MU_REGISTERED_IN | MU_REGISTERED_OUT)

/* Fields that a kind does not use are zero, so signatures compare as bytes. */
typedef struct mu_signature {
    uint64_t count;  /* of one block; if uneven, of all (0 for all_to_all_v, which has no total) */
    uint64_t digest; /* of uneven counts, its place in a launch or a lane, registered offsets */
    union {
        int32_t root;
        int32_t tag;
    };
    uint8_t kind;
    uint8_t dtype;
    uint8_t op;
    uint8_t flags;
} mu_signature;

static inline bool mu_signatures_equal(const mu_signature *a, const mu_signature *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* A signature holds private tags as the numbers below MUSTER_ANY_TAG. This converts either way. */
static inline int32_t mu_flip_private_tag(int32_t tag) {
    return MUSTER_ANY_TAG - 1 - tag;
}

static inline bool mu_tag_is_private(int32_t tag) {
    return tag < MUSTER_ANY_TAG;
}

static inline bool mu_kind_is_rooted(mu_kind kind) {
    return mu_kinds[kind].in.root_only || mu_kinds[kind].out.root_only;
}

static inline bool mu_kind_grows(mu_kind kind) {
    return kind == MU_GROW || kind == MU_ADMIT;
}

static inline bool mu_kind_is_transition(mu_kind kind) {
    return kind == MU_SUSPEND || kind == MU_RESUME;
}

static inline bool mu_kind_is_transfer(mu_kind kind) {
    return kind == MU_SEND || kind == MU_RECV || kind == MU_PEEK;
}

static inline bool mu_kind_scans(mu_kind kind) {
    return kind == MU_SCAN || kind == MU_EXCLUSIVE_SCAN;
}

/* For signatures from another process, before their fields index a table. */
bool mu_signature_is_valid(const mu_signature *signature);
/* "all_reduce #17", "all_gather_v #3", "send #4 to rank 1 (tag 7)". */
void mu_text_add_call(mu_text *text, const mu_signature *signature, uint64_t sequence, int peer);
/* What `mine` has where it differs from `other`: "called barrier", "passed 512 x f32". */
void mu_text_add_difference(mu_text *text, const mu_signature *mine, const mu_signature *other);

#endif
