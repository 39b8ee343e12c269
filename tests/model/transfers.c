/* Random messages between ranks. All ranks draw one list, and each posts its ends of it in its own
 * way. Blocking calls that follow the list's order cannot wait on each other in a cycle. */
#include "model/step.h"

enum { MOST_MESSAGES = MOST_PARTS / 2, COMMON_TAGS = 3 };

typedef struct message {
    int from;
    int to;
    int tag;
    muster_dtype dtype;
    size_t count;
    uint64_t seed;
} message;

typedef struct ends {
    muster_transfer list[MOST_PARTS];
    int length;
} ends;

/* Ranks are drawn from a few neighbours, so that pairs and tags repeat. A tag that no other message
 * has lets the receiver leave the sender open. */
static message draw_message(sequence *run, int index, int first_rank) {
    message m;
    m.from = (first_rank + (int)draw(&run->shared, 3)) % run->size;
    m.to = (first_rank + (int)draw(&run->shared, 4)) % run->size;
    m.tag = (int)draw(&run->shared, COMMON_TAGS + 1);
    if (m.tag == COMMON_TAGS)
        m.tag += run->steps_taken * MOST_MESSAGES + index;
    m.dtype = draw(&run->shared, SERIAL_DTYPES);
    m.count = draw_count(run, m.dtype, 1);
    m.seed = test_random(&run->shared);
    return m;
}

static void add_end(sequence *run, ends *mine, const message *m, bool sends) {
    pattern data;
    test_fill(&data, sizeof data, m->seed);
    buffer *b = step_add_buffer(run, m->count, m->dtype);
    pattern_copy(b->after + b->offset, &data, 0, m->count, m->dtype);
    if (sends)
        pattern_copy(b->before + b->offset, &data, 0, m->count, m->dtype);
    int peer = sends ? m->to : m->from;
    mine->list[mine->length++] = (muster_transfer){
        sends ? MUSTER_SEND : MUSTER_RECV, buffer_data(b), m->count, m->dtype, peer, m->tag};
    step_describe(run->current, " %s(%zu x %s, rank %d, tag %d)", sends ? "send" : "recv", m->count,
                  muster_dtype_name(m->dtype), peer, m->tag);
}

/* Keeps the order within each tag, which is all that matching depends on. */
static void sort_by_tag(ends *mine) {
    for (int i = 1; i < mine->length; i++) {
        for (int j = i; j > 0 && mine->list[j - 1].tag < mine->list[j].tag; j--) {
            muster_transfer moved = mine->list[j];
            mine->list[j] = mine->list[j - 1];
            mine->list[j - 1] = moved;
        }
    }
}

static void post_end(sequence *run, const muster_transfer *t, bool with_handle) {
    step *current = run->current;
    muster_call how = step_call(run, with_handle || t->peer == run->rank);
    how.tag = t->tag;
    if (t->direction == MUSTER_SEND) {
        step_posted(run, muster_send(run->group, t->data, t->count, t->dtype, t->peer, &how));
        return;
    }
    current->senders[current->sender_count].reported = -2;
    current->senders[current->sender_count].expected = t->peer;
    how.source = &current->senders[current->sender_count++].reported;
    bool from_any =
        t->tag >= COMMON_TAGS && !run->target->ordered_transfers && !run->target->named_senders;
    step_posted(run, muster_recv(run->group, t->data, t->count, t->dtype,
                                 from_any ? MUSTER_ANY_RANK : t->peer, &how));
}

void post_transfers(sequence *run) {
    enum { BLOCKING, HANDLES, BATCH, WAYS };
    static const char *const names[WAYS] = {"blocking", "handles", "batch"};
    size_t way = draw(&run->own, WAYS);
    step_describe(run->current, " %s", names[way]);
    ends mine = {.length = 0};
    int first_rank = (int)draw(&run->shared, run->size);
    for (int index = (int)draw(&run->shared, MOST_MESSAGES); index >= 0; index--) {
        message m = draw_message(run, index, first_rank);
        if (m.from == run->rank)
            add_end(run, &mine, &m, true);
        if (m.to == run->rank)
            add_end(run, &mine, &m, false);
    }
    if (way != BLOCKING && !run->target->ordered_transfers && draw(&run->own, 2)) {
        sort_by_tag(&mine);
        step_describe(run->current, " by falling tag");
    }
    step_upload(run);
    if (way == BATCH) {
        muster_call how = step_call(run, draw(&run->own, 2));
        step_posted(run, muster_batch(run->group, mine.list, mine.length, &how));
    }
    for (int i = 0; way != BATCH && i < mine.length; i++)
        post_end(run, &mine.list[i], way == HANDLES);
}
