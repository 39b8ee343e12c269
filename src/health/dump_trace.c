/* The recorder in the Trace Event Format, with a "muster" member that says whose it is. Members may
 * be added to it; any other change needs a new version, which cli/trace must learn. */
#include "base/clock.h"
#include "health/dump_formats.h"

#include <inttypes.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1, LONGEST_ESCAPE = 6, EVENT_CAPACITY = 512 };
#define ERROR_CAPACITY (MU_SUBJECT_CAPACITY + MU_VERDICT_CAPACITY + 2)

/* A viewer's track cannot hold slices that overlap, so each operation takes the first free lane. */
typedef struct lanes {
    size_t count;
    int64_t free_from_ns[MU_RECORD_COUNT];
} lanes;

static size_t take_lane(lanes *taken, const mu_record *record) {
    size_t lane = 0;
    while (lane < taken->count && taken->free_from_ns[lane] > record->posted_ns)
        lane++;
    taken->count += lane == taken->count;
    taken->free_from_ns[lane] = record->ended_ns;
    return lane;
}

static void add(mu_buffer *out, const char *text) {
    mu_buffer_append(out, text, strlen(text));
}

static void add_string_member(mu_buffer *out, const char *key, const char *value) {
    size_t room = strlen(key) + LONGEST_ESCAPE * strlen(value) + 32;
    if (!mu_buffer_reserve(out, room))
        return;
    mu_text text = mu_text_in(out->data + out->length, room);
    mu_text_add(&text, ",\"%s\":", key);
    mu_text_add_quoted(&text, value);
    out->length += text.length;
}

void mu_dump_add_job_ranks(mu_buffer *out, const mu_snapshot *snapshot) {
    add(out, "[");
    for (int rank = 0; rank < snapshot->size; rank++) {
        char number[16];
        mu_text text = MU_TEXT(number);
        mu_text_add(&text, "%s%d", rank ? ", " : "", mu_snapshot_job_rank(snapshot, rank));
        add(out, number);
    }
    add(out, "]");
}

/* So that a rank that left no dump can be named too. */
static void add_job_ranks(mu_buffer *out, const mu_snapshot *snapshot) {
    if (!snapshot->naming->job_ranks)
        return;
    add(out, ",\"job_ranks\":");
    mu_dump_add_job_ranks(out, snapshot);
}

/* Times since 1970 are strings, because JSON's readers hold numbers as doubles. */
static void add_header(mu_buffer *out, const mu_snapshot *snapshot, int64_t origin_ns) {
    int job_rank = mu_snapshot_job_rank(snapshot, snapshot->rank);
    char line[ERROR_CAPACITY];
    mu_text text = MU_TEXT(line);
    mu_text_add(&text,
                "{\"muster\":{\"version\":%d,\"group_id\":\"%016" PRIx64
                "\",\"rank\":%d,\"world_size\":%d,\"pid\":%d,\"job_rank\":%d,",
                FORMAT_VERSION, snapshot->id, snapshot->rank, snapshot->size, (int)getpid(),
                job_rank);
    mu_text_add(&text,
                "\"origin_ns\":\"%" PRId64 "\",\"dumped_ns\":\"%" PRId64 "\",\"dropped\":%" PRIu64,
                origin_ns + snapshot->wall_offset_ns, snapshot->taken_ns + snapshot->wall_offset_ns,
                snapshot->dropped);
    add(out, line);
    add_string_member(out, "group", snapshot->name);
    add_string_member(out, "description", snapshot->naming->description);
    add_job_ranks(out, snapshot);
    add_string_member(out, "host", snapshot->host);
    text = MU_TEXT(line);
    const mu_verdict *verdict = snapshot->verdict;
    if (verdict)
        mu_text_add(&text, "%s%s%s", verdict->subject, verdict->subject[0] ? ": " : "",
                    verdict->text);
    add_string_member(out, "error", line);
    text = MU_TEXT(line);
    mu_text_add(
        &text,
        "},\n\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
        "{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"rank %d\"}}",
        (int)getpid(), job_rank);
    add(out, line);
}

static void add_microseconds(mu_text *text, const char *key, int64_t ns) {
    mu_text_add(text, ",\"%s\":%" PRId64 ".%03" PRId64, key, ns / MU_US, ns % MU_US);
}

static void add_arguments(mu_text *text, const mu_record *record) {
    const mu_signature *call = &record->signature;
    const mu_kind_info *kind = &mu_kinds[call->kind];
    if (kind->in.shape == MU_NO_BLOCK && kind->out.shape == MU_NO_BLOCK)
        return;
    if (call->kind != MU_ALL_TO_ALL || !(call->flags & MU_UNEVEN))
        mu_text_add(text, ",\"count\":%" PRIu64, call->count);
    mu_text_add(text, ",\"dtype\":\"%s\",\"buffers\":\"%s\"", muster_dtype_name(call->dtype),
                call->flags & MU_ON_DEVICE ? "device" : "host");
    if (kind->reduces)
        mu_text_add(text, ",\"op\":\"%s\"", muster_op_name(call->op));
    if (mu_kind_is_rooted(call->kind))
        mu_text_add(text, ",\"root\":%d", call->root);
    if (mu_kind_is_transfer(call->kind))
        mu_text_add(text, ",\"peer\":%d,\"tag\":%d", record->peer, call->tag);
}

static void add_event(mu_buffer *out, const mu_snapshot *snapshot, const mu_record *record,
                      size_t lane, int64_t origin_ns) {
    static const char *const states[] = {[MU_POSTED] = "posted",
                                         [MU_SUBMITTED] = "submitted",
                                         [MU_DONE] = "done",
                                         [MU_FAILED] = "failed"};
    char line[EVENT_CAPACITY];
    mu_text text = MU_TEXT(line);
    mu_text_add(&text, ",\n{\"ph\":\"X\",\"name\":\"");
    mu_text_add_call(&text, &record->signature, record->sequence,
                     mu_snapshot_job_rank(snapshot, record->peer));
    mu_text_add(&text, "\",\"pid\":%d,\"tid\":%zu", (int)getpid(), lane + 1);
    add_microseconds(&text, "ts", record->posted_ns - origin_ns);
    add_microseconds(&text, "dur", record->ended_ns - record->posted_ns);
    mu_text_add(&text, ",\"args\":{\"state\":\"%s\",\"sequence\":%" PRIu64, states[record->state],
                record->sequence);
    add_arguments(&text, record);
    mu_text_add(&text, "}}");
    add(out, line);
}

void mu_dump_as_trace(const mu_snapshot *snapshot, mu_buffer *out) {
    lanes taken = {.count = 0};
    int64_t origin_ns = snapshot->taken_ns;
    for (size_t i = 0; i < snapshot->count; i++)
        origin_ns = MU_MIN(origin_ns, snapshot->records[i].posted_ns);
    add_header(out, snapshot, origin_ns);
    for (size_t i = 0; i < snapshot->count; i++)
        add_event(out, snapshot, &snapshot->records[i], take_lane(&taken, &snapshot->records[i]),
                  origin_ns);
    add(out, "\n]}\n");
}
