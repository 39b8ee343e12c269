/* The kinds of operation, and the part of a call on which ranks must agree. */
#ifndef MU_OP_SIGNATURE_H
#define MU_OP_SIGNATURE_H

#include "base/text.h"
#include "muster.h"

#include <string.h>

typedef enum mu_kind {
    MU_SEND,
    MU_RECV,
    MU_BARRIER,
    MU_BROADCAST,
    MU_ALL_REDUCE,
    MU_REDUCE,
    MU_REDUCE_SCATTER,
    MU_ALL_GATHER,
    MU_GATHER,
    MU_SCATTER,
    MU_ALL_TO_ALL,
    MU_SPLIT,
    MU_GROW,
    MU_SUBGROUP,
    MU_BATCH,
    MU_COALESCE,
    MU_OPEN,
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

extern const mu_kind_info mu_kinds[MU_KIND_COUNT];

#define MU_DTYPE_COUNT (MUSTER_BOOL + 1)
#define MU_OP_COUNT (MUSTER_BXOR + 1)

typedef struct mu_dtype_info {
    const char *name;
    uint8_t size;
    bool floating;
} mu_dtype_info;

extern const mu_dtype_info mu_dtypes[MU_DTYPE_COUNT];

enum { MU_ON_DEVICE = 1, MU_UNEVEN = 2, MU_REGISTERED_IN = 4, MU_REGISTERED_OUT = 8 };
#define MU_REGISTERED (MU_REGISTERED_IN | MU_REGISTERED_OUT)

/* Fields that a kind does not use are zero, so signatures compare as bytes. */
typedef struct mu_signature {
    uint64_t count;  /* of one block; if uneven, of all (0 for all_to_all_v, which has no total) */
    uint64_t digest; /* of uneven counts, the place in a coalesced launch, registered offsets */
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

static inline bool mu_kind_is_rooted(mu_kind kind) {
    return mu_kinds[kind].in.root_only || mu_kinds[kind].out.root_only;
}

static inline bool mu_kind_is_transfer(mu_kind kind) {
    return kind == MU_SEND || kind == MU_RECV;
}

/* For signatures from another process, before their fields index a table. */
bool mu_signature_is_valid(const mu_signature *signature);
/* "all_reduce #17", "all_gather_v #3", "send #4 to rank 1 (tag 7)". */
void mu_text_add_call(mu_text *text, const mu_signature *signature, uint64_t sequence, int peer);
/* What `mine` has where it differs from `other`: "called barrier", "passed 512 x f32". */
void mu_text_add_difference(mu_text *text, const mu_signature *mine, const mu_signature *other);

#endif
