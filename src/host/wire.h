/* A transport between this rank and some of its peers. Every function is called with the ledger's
 * lock, and none blocks. */
#ifndef MU_HOST_WIRE_H
#define MU_HOST_WIRE_H

#include "op/op.h"

typedef enum mu_frame_type {
    MU_FRAME_EAGER,  /* a whole message of `size` bytes, which is its payload */
    MU_FRAME_OFFER,  /* a message of `size` bytes waits for its receive */
    MU_FRAME_CLEAR,  /* the offer whose ticket is `size` has been matched */
    MU_FRAME_CREDIT, /* `size` bytes of eager messages have been received */
    MU_FRAME_LOAN,   /* an offer whose payload, a uint64_t, tells the wire where to read it */
    MU_FRAME_TAKEN,  /* the loan whose ticket is `size` has been read */
    MU_FRAME_PRIVATE /* the first of the types that a wire may use for itself */
} mu_frame_type;

/* Messages match only within their context. */
typedef enum mu_match_context {
    MU_CONTEXT_TRANSFER,   /* by tag */
    MU_CONTEXT_DEVICE,     /* in order, and without data: the check of a GPU transfer */
    MU_CONTEXT_COLLECTIVE, /* in order: the steps of collectives between machines */
    MU_CONTEXT_COUNT
} mu_match_context;

typedef struct mu_frame {
    mu_signature signature;
    uint64_t size : 56;
    uint64_t type : 4;
    uint64_t context : 4;
} mu_frame;

static inline size_t mu_frame_payload_bytes(const mu_frame *frame) {
    if (frame->type == MU_FRAME_EAGER)
        return frame->size;
    return frame->type == MU_FRAME_LOAN ? sizeof(uint64_t) : 0;
}

#define MU_LARGEST_MESSAGE ((UINT64_C(1) << 56) - 1)

typedef struct mu_wire mu_wire;

struct mu_wire {
    const char *name;
    size_t eager_limit;
    /* Copies the frame and its payload, or returns false if there is no room yet. Frames reach a
     * peer in order. */
    bool (*put)(mu_wire *wire, int peer, const mu_frame *frame, const void *payload);
    /* These take over a matched message that is not empty, and its link, until they give it to
     * mu_match_finish. Both ends start a pair's messages in the same order, with the same ticket.
     */
    void (*push)(mu_wire *wire, mu_message *message);
    void (*pull)(mu_wire *wire, mu_message *message);
    /* For a wire that turns offers into loans. In place of `pull`, reads the message where it lies,
     * and then gives it to mu_match_return. False if it cannot, and the loan is then an offer. */
    bool (*borrow)(mu_wire *wire, mu_message *message, const void *payload);
    /* Moves a bounded amount, and gives arrived frames to mu_match_deliver. True if any moved. */
    bool (*poll)(mu_wire *wire);
};

#endif
