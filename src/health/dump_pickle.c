/* The recorder as PyTorch's torchfrtrace reads it: a pickle, here of protocol 2. It holds only the
 * collectives, because that tool raises false alarms over lone sends and receives. */
#include "health/dump_formats.h"

#include <endian.h>

#define PICKLE_BEGIN "\x80\x02"
#define PICKLE_END "."
#define DICT_BEGIN "}("
#define DICT_END "u"
#define LIST_BEGIN "]("
#define LIST_END "e"
#define FALSE_VALUE "\x89"
#define STRING_OF_LENGTH "X"
#define INTEGER_OF_8_BYTES "\x8a\x08"

#define TORCH_FORMAT_VERSION "2.10"
#define TORCH_GROUP_NAME "0"

static const char *const torch_dtypes[MU_DTYPE_COUNT] = {
    /* PyTorch has no pairs, so these go by the type of their value. */
    [MUSTER_I32_LOC] = "Int",
    [MUSTER_I64_LOC] = "Long",
    [MUSTER_F32_LOC] = "Float",
    [MUSTER_F64_LOC] = "Double",
    [MUSTER_I8] = "Char",
    [MUSTER_U8] = "Byte",
    [MUSTER_I16] = "Short",
    [MUSTER_I32] = "Int",
    [MUSTER_U32] = "UInt32",
    [MUSTER_I64] = "Long",
    [MUSTER_U64] = "UInt64",
    [MUSTER_F16] = "Half",
    [MUSTER_BF16] = "BFloat16",
    [MUSTER_F32] = "Float",
    [MUSTER_F64] = "Double",
    [MUSTER_F8E4M3] = "Float8_e4m3fn",
    [MUSTER_F8E5M2] = "Float8_e5m2",
    [MUSTER_BOOL] = "Bool",
};

static void add_code(mu_buffer *out, const char *code) {
    mu_buffer_append(out, code, strlen(code));
}

static void add_counted(mu_buffer *out, const char *text, size_t length) {
    uint32_t prefix = htole32((uint32_t)length);
    add_code(out, STRING_OF_LENGTH);
    mu_buffer_append(out, &prefix, sizeof prefix);
    mu_buffer_append(out, text, length);
}

static void add_string(mu_buffer *out, const char *text) {
    add_counted(out, text, strlen(text));
}

static void add_integer(mu_buffer *out, uint64_t value) {
    value = htole64(value);
    add_code(out, INTEGER_OF_8_BYTES);
    mu_buffer_append(out, &value, sizeof value);
}

static void open_member(mu_buffer *out, const char *key, const char *code) {
    add_string(out, key);
    add_code(out, code);
}

static void add_string_member(mu_buffer *out, const char *key, const char *value) {
    add_string(out, key);
    add_string(out, value);
}

static void add_integer_member(mu_buffer *out, const char *key, uint64_t value) {
    add_string(out, key);
    add_integer(out, value);
}

/* The tool knows a fixed list of names, and checks that a plain gather's blocks are equal. */
static void add_operation_name(mu_buffer *out, const mu_signature *call) {
    const char *name = mu_kinds[call->kind].name;
    if (mu_kinds[call->kind].out.shape == MU_NO_BLOCK)
        name = "all_reduce_barrier";
    else if (mu_kind_scans(call->kind))
        name = "all_reduce";
    else if (call->flags & MU_UNEVEN && call->kind == MU_ALL_GATHER)
        name = "ALLGATHER_coalesced";
    else if (call->flags & MU_UNEVEN && call->kind == MU_REDUCE_SCATTER)
        name = "REDUCE_SCATTER_coalesced";
    char full[64];
    mu_text text = MU_TEXT(full);
    mu_text_add(&text, "nccl:%s", name);
    add_string_member(out, "profiling_name", full);
}

static void add_side(mu_buffer *out, const char *sizes_key, const char *dtypes_key,
                     const mu_signature *call, mu_side side, int ranks) {
    bool is_one_of_many = side.shape == MU_BLOCK_PER_RANK && !(call->flags & MU_UNEVEN);
    open_member(out, sizes_key, LIST_BEGIN LIST_BEGIN);
    add_integer(out, call->count * (is_one_of_many ? ranks : 1));
    add_code(out, LIST_END LIST_END);
    open_member(out, dtypes_key, LIST_BEGIN);
    add_string(out, torch_dtypes[call->dtype]);
    add_code(out, LIST_END);
}

static void add_entry(mu_buffer *out, const mu_snapshot *snapshot, const char *description,
                      const mu_record *record) {
    const mu_signature *call = &record->signature;
    add_code(out, DICT_BEGIN);
    /* The tool lines ranks up by this, so it must not count transfers. */
    add_integer_member(out, "record_id", record->sequence - 1);
    add_integer_member(out, "collective_seq_id", record->sequence);
    add_integer_member(out, "p2p_seq_id", 0);
    open_member(out, "is_p2p", FALSE_VALUE);
    open_member(out, "process_group", LIST_BEGIN);
    add_string(out, TORCH_GROUP_NAME);
    add_string(out, description);
    add_code(out, LIST_END);
    add_operation_name(out, call);
    add_side(out, "input_sizes", "input_dtypes", call, mu_kinds[call->kind].in, snapshot->size);
    add_side(out, "output_sizes", "output_dtypes", call, mu_kinds[call->kind].out, snapshot->size);
    /* It has no state for a failure, and would blame a rank that dumped before its own. */
    add_string_member(out, "state", record->state == MU_DONE ? "completed" : "scheduled");
    add_integer_member(out, "time_created_ns", record->posted_ns + snapshot->wall_offset_ns);
    open_member(out, "frames", LIST_BEGIN LIST_END);
    add_code(out, DICT_END);
}

static void add_rank_list(mu_buffer *out, const mu_snapshot *snapshot) {
    mu_buffer list = {0};
    mu_dump_add_job_ranks(&list, snapshot);
    add_counted(out, list.data, list.length);
    out->failed |= list.failed;
    mu_buffer_free(&list);
}

void mu_dump_as_pickle(const mu_snapshot *snapshot, mu_buffer *out) {
    const char *description = snapshot->naming->label;
    add_code(out, PICKLE_BEGIN DICT_BEGIN);
    add_string_member(out, "version", TORCH_FORMAT_VERSION);
    open_member(out, "pg_config", DICT_BEGIN);
    open_member(out, TORCH_GROUP_NAME, DICT_BEGIN);
    add_string_member(out, "desc", description);
    add_string(out, "ranks");
    add_rank_list(out, snapshot);
    add_code(out, DICT_END DICT_END);
    open_member(out, "entries", LIST_BEGIN);
    for (size_t i = 0; i < snapshot->count; i++) {
        if (mu_kinds[snapshot->records[i].signature.kind].collective)
            add_entry(out, snapshot, description, &snapshot->records[i]);
    }
    add_code(out, LIST_END DICT_END PICKLE_END);
}
